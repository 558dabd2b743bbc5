// What the process holds.
#ifndef PROCESS_H
#define PROCESS_H

#include <unistd.h>

#include "check.h"

// AddressSanitizer keeps freed memory aside, and looks for leaks itself.
#ifdef __SANITIZE_ADDRESS__
enum { IS_SANITIZED = 1 };
#else
enum { IS_SANITIZED = 0 };
#endif

static inline long resident_bytes(void) {
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(file && fscanf(file, "%*d %ld", &pages) == 1);
    fclose(file);
    return pages * sysconf(_SC_PAGESIZE);
}

#endif
