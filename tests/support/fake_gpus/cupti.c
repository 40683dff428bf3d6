/* libcupti.so.13, with the layout that CUPTI 13 gives its activity records. Its clock is the wall
   clock, its thread ids are pthread's unless told otherwise, and another thread returns buffers. */
#include <pthread.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>

#include "state.h"

enum { MEMCPY = 1, MEMSET = 2, DRIVER = 4, RUNTIME = 5, KERNEL = 10, KINDS };
enum { INVALID_OPERATION = 7, MAX_LIMIT_REACHED = 12, NOT_INITIALIZED = 15, TAKEN = 39 };
static const size_t SIZES[KINDS] = {
    [MEMCPY] = 112, [MEMSET] = 104, [DRIVER] = 40, [RUNTIME] = 40, [KERNEL] = 248};

static void (*request)(uint8_t **, size_t *, size_t *);
static void (*complete)(void *, uint32_t, uint8_t *, size_t, size_t);
static int subscribed, system_ids, enabled[KINDS];
static uint32_t correlation;
static uint8_t *buffer;
static size_t size, used, dropped;

#define PUT(record, offset, type, value) (*(type *)((record) + (offset)) = (value))
#define MAY_FAIL if (figure(0, __func__, 0)) return figure(0, __func__, 0)

static int note(const char *word) {
    FILE *file = open_state(0, "cupti", "a");
    return fprintf(file, "%s\n", word), fclose(file);
}

int cuptiSetThreadIdType(int type) { return system_ids = type, 0; }
int cuptiActivityFlushPeriod(uint32_t period) { return 0; }
int cuptiUnsubscribe(void *subscriber) { return subscribed = 0; }
int cuptiFinalize(void) { return request = NULL, system_ids = 0, note("detach"); }
int cuptiActivityDisable(int kind) { return enabled[kind] = 0; }

int cuptiGetTimestamp(uint64_t *now) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return *now = time.tv_sec * 1000000000ULL + time.tv_nsec, 0;
}

int cuptiSubscribe(void **subscriber, void *callback, void *data) {
    MAY_FAIL;
    if (subscribed) return TAKEN;
    return *subscriber = &subscribed, subscribed = 1, note("attach");
}

int cuptiActivityRegisterCallbacks(void *requested, void *completed) {
    return request = requested, complete = completed, 0;
}

int cuptiActivityEnable(int kind) {
    MAY_FAIL;
    return request ? enabled[kind] = 1, 0 : NOT_INITIALIZED;
}

int cuptiActivityGetNumDroppedRecords(void *context, uint32_t stream, size_t *count) {
    return *count = dropped, dropped = 0;
}

int cuptiActivityGetNextRecord(uint8_t *start, size_t valid, uint8_t **record) {
    uint8_t *next = *record ? *record + SIZES[*(int *)*record] : start;
    return next < start + valid ? *record = next, 0 : MAX_LIMIT_REACHED;
}

static void *deliver(void *unused) { return complete(NULL, 0, buffer, size, used), NULL; }

int cuptiActivityFlushAll(uint32_t flags) {
    pthread_t worker;
    if (!request) return INVALID_OPERATION;
    if (buffer) pthread_create(&worker, NULL, deliver, NULL), pthread_join(worker, NULL);
    buffer = NULL, used = 0;
    MAY_FAIL;
    return 0;
}

static uint8_t *new_record(int kind) {
    size_t most;
    if (!enabled[kind]) return NULL;
    if (!buffer) request(&buffer, &size, &most);
    if (!buffer || used + SIZES[kind] > figure(0, "cupti_room", size)) return dropped++, NULL;
    uint8_t *record = memset(buffer + used, 0, SIZES[kind]);
    return used += SIZES[kind], PUT(record, 0, int, kind), record;
}

/* For the stand-in provider: a call of an API at a moment, and its work 5 µs later. */
void fake_launch(int api, int kind, const char *name, int direction, uint64_t at, uint64_t ns) {
    uint8_t *record;
    correlation++;
    if ((record = new_record(kind))) {
        PUT(record, 16, uint64_t, at + 5000), PUT(record, 24, uint64_t, at + 5000 + ns);
        if (kind == KERNEL) {
            PUT(record, 48, uint32_t, 14), PUT(record, 92, uint32_t, correlation);
            PUT(record, 104, char *, strdup(name));
        } else {
            PUT(record, 4, uint8_t, direction), PUT(record, 8, uint64_t, 4096);
            PUT(record, 40, uint32_t, 7), PUT(record, 44, uint32_t, correlation);
        }
    }
    if ((record = new_record(api))) {
        PUT(record, 8, uint64_t, at), PUT(record, 16, uint64_t, at + 500);
        PUT(record, 28, uint32_t, system_ids ? syscall(SYS_gettid) : pthread_self());
        PUT(record, 32, uint32_t, correlation);
    }
}
