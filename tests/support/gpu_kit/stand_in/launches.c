/* The fake libcuda.so.1, with launches. The only kernel that the tests launch is one that faults. */
#define cuGetProcAddress_v2 find_usual
#include "cuda.c"
#undef cuGetProcAddress_v2

static int load(long *module, const char *ptx) { IN_CONTEXT; return *module = 1, !strstr(ptx, ".entry"); }
static int find(long *function, long module, const char *name) { IN_CONTEXT; return *function = 1, 0; }
static int launch(long function) { IN_CONTEXT; return fake_poison(), 0; }
static int synchronize(void) { IN_CONTEXT; return 0; }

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
