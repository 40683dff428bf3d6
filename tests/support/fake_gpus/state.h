/* The fake GPUs' state is a folder, $FAKE_GPUS, that a test changes while they are in use.
   The file `1.load` holds a figure of board 1, and `1.cuInit` the status that a call gives there. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BOARDS 2
#define GIB (1LL << 30)

static FILE *open_state(int board, const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d.%s", getenv("FAKE_GPUS"), board, name);
    return fopen(path, mode);
}

static long long figure(int board, const char *name, long long usual) {
    FILE *file = open_state(board, name, "r");
    if (file) {
        if (fscanf(file, "%lld", &usual) != 1) abort();
        fclose(file);
    }
    return usual;
}

static long long total_memory(int board) { return (board + 1) * 8 * GIB; }

static long long free_memory(int board) {
    return figure(board, "free", total_memory(board) - GIB / 4);
}
