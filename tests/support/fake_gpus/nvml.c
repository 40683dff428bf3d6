/* libnvidia-ml.so.1. A handle is a board's number plus one, and more for a MIG instance on it. */
#include "state.h"

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, LOST = 15 };
enum { MIG = 16 };

#define BOARD ((int)(handle % MIG) - 1)
#define ANSWERS \
    if (figure(BOARD, "lost", 0)) return LOST; \
    if (figure(BOARD, __func__, 0)) return figure(BOARD, __func__, 0)
#define WHOLE_BOARD_ANSWERS ANSWERS; if (handle > MIG) return NOT_SUPPORTED

struct process { unsigned pid; unsigned long long memory; unsigned instance[2]; };

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return strcpy(text, "590.1"), 0; }

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    int board = uuid[5] - '0', mig = figure(board, "mig", 0);
    *handle = board + 1 + mig * MIG;
    return strlen(uuid) != 40 || strncmp(uuid, mig ? "MIG-a" : "GPU-a", 5) ? NOT_FOUND : 0;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(long handle, long *board) {
    return *board = handle % MIG, handle > MIG ? 0 : INVALID_ARGUMENT;
}

int nvmlDeviceGetMemoryInfo(long handle, long long *memory) {
    ANSWERS;
    memory[0] = total_memory(BOARD), memory[1] = free_memory(BOARD);
    return memory[2] = memory[0] - memory[1], 0;
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates) {
    WHOLE_BOARD_ANSWERS;
    return rates[0] = figure(BOARD, "load", 0), 0;
}

int nvmlDeviceGetTemperature(long handle, int sensor, unsigned *celsius) {
    WHOLE_BOARD_ANSWERS;
    return *celsius = 50 + BOARD, 0;
}

int nvmlDeviceGetPowerUsage(long handle, unsigned *milliwatts) {
    WHOLE_BOARD_ANSWERS;
    return *milliwatts = 70000, 0;
}

int nvmlDeviceGetEnforcedPowerLimit(long handle, unsigned *milliwatts) {
    WHOLE_BOARD_ANSWERS;
    return *milliwatts = 300000, 0;
}

int nvmlDeviceGetCurrentClocksEventReasons(long handle, unsigned long long *reasons) {
    WHOLE_BOARD_ANSWERS;
    return *reasons = figure(BOARD, "reasons", 1), 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, struct process *list) {
    ANSWERS;
    unsigned pid = figure(BOARD, "process", 0);
    *count = pid != 0;
    if (pid && list) *list = (struct process){pid, GIB};
    return pid && !list ? INSUFFICIENT_SIZE : 0;
}
