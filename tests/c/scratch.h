// Copies of the fixtures to edit, in a temporary directory that goes when the program ends. Needs _GNU_SOURCE.
#ifndef SCRATCH_H
#define SCRATCH_H

#include <dirent.h>
#include <ftw.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

#include "check.h"

static char fixtures[PATH_MAX], scratch[PATH_MAX];

// Returned by value, so that `join(a, b).text` lasts for the call that it is passed to.
typedef struct {
    char text[PATH_MAX];
} path;

static inline path join(const char *folder, const char *name) {
    path joined;
    CHECK(snprintf(joined.text, PATH_MAX, "%s/%s", folder, name) < PATH_MAX);
    return joined;
}

// `data` ends in an extra NUL, and the caller frees it.
typedef struct {
    char *data;
    size_t size;
} bytes;

static inline bytes read_file(const char *folder, const char *name) {
    struct stat status;
    FILE *file = fopen(join(folder, name).text, "rb");
    CHECK(file && fstat(fileno(file), &status) == 0);
    bytes all = {calloc(status.st_size + 1, 1), status.st_size};
    CHECK(fread(all.data, 1, all.size, file) == all.size && fclose(file) == 0);
    return all;
}

static inline void write_file(const char *name, const char *mode, const void *data, size_t size) {
    FILE *file = fopen(name, mode);
    CHECK(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
}

static inline void write_text(const char *name, const char *text) { write_file(name, "wb", text, strlen(text)); }

// Replaces the first `from`, which must be there.
static inline void edit(const char *name, const char *from, const char *to) {
    bytes all = read_file(".", name);
    char *found = memmem(all.data, all.size, from, strlen(from));
    CHECK(found);
    size_t before = found - all.data;
    write_file(name, "wb", all.data, before);
    write_file(name, "ab", to, strlen(to));
    write_file(name, "ab", found + strlen(from), all.size - before - strlen(from));
    free(all.data);
}

// Copies a fixture's files into the working directory.
static inline void add_fixture(const char *name) {
    path folder = join(fixtures, name);
    DIR *listing = opendir(folder.text);
    CHECK(listing);
    for (struct dirent *entry; (entry = readdir(listing));) {
        if (entry->d_name[0] == '.') continue;
        bytes all = read_file(folder.text, entry->d_name);
        write_file(entry->d_name, "wb", all.data, all.size);
        free(all.data);
    }
    closedir(listing);
}

// Makes a new copy of a fixture the working directory.
static inline void enter_copy(const char *name) {
    path folder = join(scratch, "XXXXXX");
    CHECK(mkdtemp(folder.text) && chdir(folder.text) == 0);
    add_fixture(name);
}

static inline int remove_entry(const char *name, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(name);
}

static inline void remove_scratch(void) { nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS); }

static inline void open_scratch(const char *fixtures_folder) {
    path folder = join(getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp", "tenon-XXXXXX");
    CHECK(realpath(fixtures_folder, fixtures) && mkdtemp(folder.text) && realpath(folder.text, scratch));
    CHECK(atexit(remove_scratch) == 0);
}

#endif
