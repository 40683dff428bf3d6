/* libnvinfer.so.10, which the daemon asks only for its version. */
int getInferLibVersion(void) { return 101600; }
