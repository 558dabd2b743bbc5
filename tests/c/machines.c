// On a machine with too little memory, few cores or no GPU, the library says so and goes on working.
//   machines LONG_CONTEXT_FIXTURE SMOLLM_FOLDER
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <sys/resource.h>

#include "process.h"

static long status_number(const char *field) {
    char status[8192] = {0};
    FILE *file = fopen("/proc/self/status", "r");
    CHECK(file && fread(status, 1, sizeof status - 1, file) && fclose(file) == 0 && strstr(status, field));
    return atol(strstr(status, field) + strlen(field));
}

// Workers that are never started cannot slow anything, so this needs no clock.
static void threads_follow_affinity(void) {
    cpu_set_t all, one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_getaffinity(0, sizeof all, &all) == 0 && sched_setaffinity(0, sizeof one, &one) == 0);
    for (uint32_t threads = 0; threads <= 4; threads += 4) {
        tenon_engine *engine;
        tenon_engine_options options = {.size = sizeof options, .threads = threads};
        OK(tenon_engine_create(&options, &engine));
        CHECK(strstr(tenon_engine_description(engine), ", 1 thread") && status_number("Threads:") == 1);
        tenon_engine_free(engine);
    }
    CHECK(sched_setaffinity(0, sizeof all, &all) == 0);
}

static void memory_runs_out(const char *folder, const char *large_folder) {
    tenon_engine *engine;
    tenon_model *model, *large = NULL;
    tenon_sequence *sequence = NULL;
    // A budget that the limit belies, so that the allocations themselves fail.
    tenon_engine_options generous = {.size = sizeof generous, .memory_bytes = 1 << 30};
    OK(tenon_engine_create(&generous, &engine));
    OK(tenon_model_load(engine, folder, NULL, &model));

    struct rlimit before;
    CHECK(getrlimit(RLIMIT_DATA, &before) == 0);
    struct rlimit tight = {(status_number("VmData:") << 10) + (96 << 20), before.rlim_max};
    CHECK(setrlimit(RLIMIT_DATA, &tight) == 0);
    tenon_sequence_options longest = {.size = sizeof longest, .max_tokens = tenon_model_context_length(model)};
    FAILS(tenon_sequence_create(model, &longest, &sequence), OUT_OF_MEMORY, "");
    FAILS(tenon_model_load(engine, large_folder, NULL, &large), OUT_OF_MEMORY, "");
    CHECK(!sequence && !large);
    sequence = start(model, 8);
    OK(tenon_decode(sequence, 1));
    tenon_sequence_free(sequence);
    CHECK(setrlimit(RLIMIT_DATA, &before) == 0);
    tenon_model_free(model);
    tenon_engine_free(engine);
}

static void cuda_is_given_or_refused(void) {
    tenon_engine *engine = NULL;
    tenon_engine_options options = {.size = sizeof options, .device = TENON_DEVICE_CUDA};
    tenon_error *error = tenon_engine_create(&options, &engine);
    CHECK(error ? !engine : tenon_engine_device(engine) == TENON_DEVICE_CUDA);
    tenon_engine_free(engine);
    if (dlopen("libcuda.so.1", RTLD_LAZY)) {
        tenon_error_free(error);
    } else {
        FAILS(error, UNSUPPORTED, "libcuda.so.1");
    }
    OK(tenon_engine_create(NULL, &engine));
    CHECK(tenon_engine_device(engine) == TENON_DEVICE_CPU);
    tenon_engine_free(engine);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    threads_follow_affinity();
    // The sanitizer itself ends the process when memory runs out.
    if (!IS_SANITIZED) memory_runs_out(argv[1], argv[2]);
    cuda_is_given_or_refused();
    return 0;
}
