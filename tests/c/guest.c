// The library leaves its host as it found it: signals, affinity, threads, descriptors, memory and an idle CPU.
#define _GNU_SOURCE
#include <dirent.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "check.h"
#include "process.h"

static int entries(const char *folder) {
    int count = 0;
    DIR *listing = opendir(folder);
    CHECK(listing);
    while (readdir(listing)) count++;
    closedir(listing);
    return count;
}

typedef struct {
    void (*handlers[32])(int);
    bool blocked[32];
    cpu_set_t affinity;
} settings;

static void read_settings(settings *out) {
    sigset_t mask;
    memset(out, 0, sizeof *out);
    CHECK(sigprocmask(SIG_BLOCK, NULL, &mask) == 0 && sched_getaffinity(0, sizeof out->affinity, &out->affinity) == 0);
    for (int signal = 1; signal < 32; signal++) {
        struct sigaction action;
        CHECK(sigaction(signal, NULL, &action) == 0);
        out->handlers[signal] = action.sa_handler;
        out->blocked[signal] = sigismember(&mask, signal);
    }
}

static tenon_sequence *use(const char *folder) {
    tenon_model *model = load(folder, TENON_WEIGHTS_Q4, TENON_PRECISION_FAST);
    tenon_sequence *sequence = start(model, 0);
    tenon_model_free(model);
    OK(tenon_prefill(sequence, (int32_t[100]){0}, 100));
    return sequence;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    settings before, after;
    read_settings(&before);
    int threads = entries("/proc/self/task"), descriptors = entries("/proc/self/fd");

    tenon_sequence *idle = use(argv[1]);
    CHECK(entries("/proc/self/fd") == descriptors);
    clock_t busy = clock();
    sleep(2);
    CHECK(clock() - busy < 2 * CLOCKS_PER_SEC / 100);
    OK(tenon_decode(idle, 1));
    tenon_sequence_free(idle);

    long resident = 0;
    for (int cycle = 0; cycle < 110; cycle++) {
        if (cycle == 10) resident = resident_bytes();
        tenon_sequence_free(use(argv[1]));
    }
    CHECK(IS_SANITIZED || resident_bytes() - resident < 1 << 20);
    // A joined thread lingers in /proc for a moment.
    usleep(100000);
    CHECK(entries("/proc/self/task") == threads && entries("/proc/self/fd") == descriptors);
    read_settings(&after);
    CHECK(memcmp(&before, &after, sizeof before) == 0);
    return 0;
}
