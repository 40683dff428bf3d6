/* libcuda.so.1. It numbers the boards the other way round from NVML, as a real one may. */
#include "state.h"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_CONTEXT = 201, UNSUPPORTED_AFFINITY = 224,
       ILLEGAL_ADDRESS = 700 };

static int visible[BOARDS], count, poisoned;
static __thread long current; /* A context is its board's number plus one. */

#define BOARD ((int)current - 1)
#define IN_CONTEXT \
    if (!current) return INVALID_CONTEXT; \
    if (poisoned) return ILLEGAL_ADDRESS; \
    if (figure(BOARD, __func__, 0)) return figure(BOARD, __func__, 0)

int cuInit(unsigned flags) {
    const char *wanted = getenv("CUDA_VISIBLE_DEVICES");
    char *list = strdup(wanted ? wanted : "0,1");
    count = 0;
    for (char *word = strtok(list, ","); word; word = strtok(NULL, ",")) {
        int board = strncmp(word, "GPU-", 4) ? BOARDS - 1 - atoi(word) : word[5] - '0';
        if (board < 0 || board >= BOARDS) break;
        if (!figure(board, "lost", 0)) visible[count++] = board;
    }
    free(list);
    return count ? 0 : NO_DEVICE;
}

int cuDriverGetVersion(int *version) { return *version = figure(0, "cuda", 13010), 0; }
int cuDeviceGetCount(int *result) { return *result = count, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, ordinal >= count; }
int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, 0xa0 + visible[device], 16), 0; }
int cuDeviceTotalMem(size_t *size, int device) { return *size = total_memory(visible[device]), 0; }
int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = visible[device] + 1, 0; }
int cuCtxSetCurrent(long context) { return current = context, 0; }

int cuDeviceGetName(char *name, int size, int device) {
    return snprintf(name, size, "Board %d", visible[device]), 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) { /* The numbers of CUdevice_attribute. */
    case 16: return *value = figure(visible[device], "multiprocessors", 108), 0;
    case 38: return *value = 40 << 20, 0;
    case 75: return *value = 8 + visible[device], 0;
    case 76: return *value = 0, 0;
    case 97: return *value = 163 << 10, 0;
    }
    return INVALID_VALUE;
}

int cuCtxGetExecAffinity(int *affinity, int type) {
    IN_CONTEXT;
    affinity[0] = type, affinity[1] = figure(BOARD, "share", -1);
    return affinity[1] < 0 ? UNSUPPORTED_AFFINITY : 0;
}

int cuMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT;
    return *free = free_memory(BOARD), *total = total_memory(BOARD), 0;
}

static int note(const char *name, const char *word) {
    FILE *file = open_state(BOARD, name, "a");
    return fprintf(file, "%s\n", word), fclose(file);
}

int cuStreamQuery(void *stream) { IN_CONTEXT; return 0; }
int cuProfilerStart(void) { IN_CONTEXT; return note("profiler", "start"); }
int cuProfilerStop(void) { IN_CONTEXT; return note("profiler", "stop"); }

int cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    IN_CONTEXT;
    return (*address = malloc(size)) ? note("pinned", "taken") : OUT_OF_MEMORY;
}

int cuMemFreeHost(void *address) { IN_CONTEXT; return free(address), note("pinned", "freed"); }

/* A copy is made only when its stream is waited for, so that to forget that gives wrong answers. */
struct copy { void *to, *from; size_t size; struct copy *next; };

int cuStreamCreate(struct copy ***stream, unsigned flags) {
    IN_CONTEXT;
    return *stream = calloc(1, sizeof **stream), 0;
}

int cuMemcpyAsync(void *to, void *from, size_t size, struct copy **stream) {
    IN_CONTEXT;
    struct copy *queued = malloc(sizeof *queued);
    *queued = (struct copy){to, from, size, *stream};
    return *stream = queued, note("copies", "copy");
}

int cuStreamSynchronize(struct copy **stream) {
    IN_CONTEXT;
    for (struct copy *next; (next = *stream); free(next))
        memcpy(next->to, next->from, next->size), *stream = next->next;
    return 0;
}

/* For the stand-in provider. */
int fake_board(void) { return count || cuInit(0), visible[0]; }
void fake_poison(void) { poisoned = 1; }

#define OFFER(function) if (!strcmp(name, #function)) *found = function

int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    *found = NULL;
    OFFER(cuInit); OFFER(cuDriverGetVersion); OFFER(cuDeviceGetCount); OFFER(cuDeviceGet);
    OFFER(cuDeviceGetUuid); OFFER(cuDeviceTotalMem); OFFER(cuDevicePrimaryCtxRetain);
    OFFER(cuCtxSetCurrent); OFFER(cuDeviceGetName); OFFER(cuDeviceGetAttribute);
    OFFER(cuCtxGetExecAffinity); OFFER(cuMemGetInfo); OFFER(cuStreamQuery);
    OFFER(cuProfilerStart); OFFER(cuProfilerStop); OFFER(cuMemHostAlloc); OFFER(cuMemFreeHost);
    OFFER(cuStreamCreate); OFFER(cuMemcpyAsync); OFFER(cuStreamSynchronize);
    if (!strcmp(name, "cuGetProcAddress")) *found = cuGetProcAddress_v2;
    if (status) *status = !*found;
    return 0;
}
