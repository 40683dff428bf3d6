/* The fake libcuda.so.1, with launches of the kernels in kernels.py. */
#define cuGetProcAddress_v2 find_usual
#include "cuda.c"
#undef cuGetProcAddress_v2

#include <stdint.h>

enum { FAULT = 1, NOTHING, DRIVER_API = 4, KERNEL = 10 };

int cuptiGetTimestamp(uint64_t *now);
void fake_launch(int api, int kind, const char *name, int direction, uint64_t at, uint64_t ns);

static int load(long *module, const char *ptx) { IN_CONTEXT; return *module = 1, 0; }
static int synchronize(void) { IN_CONTEXT; return usleep(100), 0; }

static int find(long *function, long module, const char *name) {
    IN_CONTEXT;
    return *function = strcmp(name, "fault") ? NOTHING : FAULT, 0;
}

static int launch(long function) {
    IN_CONTEXT;
    uint64_t now;
    if (function == FAULT) return fake_poison(), 0;
    cuptiGetTimestamp(&now);
    return fake_launch(DRIVER_API, KERNEL, "nothing", 0, now, 1000), 0;
}

int fake_is_poisoned(void) { return poisoned; }

int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    find_usual(name, found, version, flags, status);
    if (!strcmp(name, "cuModuleLoadData")) *found = load;
    if (!strcmp(name, "cuModuleGetFunction")) *found = find;
    if (!strcmp(name, "cuLaunchKernel")) *found = launch;
    if (!strcmp(name, "cuCtxSynchronize")) *found = synchronize;
    if (!strcmp(name, "cuGetProcAddress")) *found = cuGetProcAddress_v2;
    if (status) *status = !*found;
    return 0;
}
