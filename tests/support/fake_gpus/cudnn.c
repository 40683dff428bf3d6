/* libcudnn.so.9, which the daemon only looks for. */
int cudnnGetVersion(void) { return 91000; }
