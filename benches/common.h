// What the C benchmarks share.
#ifndef COMMON_H
#define COMMON_H

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <tenon.h>

static inline void check(tenon_error *error) {
    if (error) {
        fprintf(stderr, "error: %s\n", tenon_error_message(error));
        exit(1);
    }
}

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

#endif
