// Any thread may make any call, and overlapping calls on one sequence wait.
#include <pthread.h>

#include "check.h"

enum { THREADS = 8, STEPS = 40 };

static tenon_model *model;
static tenon_sequence *shared[2], *own[THREADS];

static void *work(void *argument) {
    size_t thread = (size_t)argument;
    own[thread] = start(model, STEPS);
    for (int step = 0; step < STEPS; step++) {
        OK(tenon_decode(own[thread], (int32_t)thread + step));
        // Threads name the same two sequences in opposite orders.
        OK(tenon_decode_batch((tenon_sequence *[]){shared[thread % 2], shared[1 - thread % 2]}, (int32_t[]){5, 5}, 2));
    }
    return NULL;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    model = load(argv[1], TENON_WEIGHTS_Q8, TENON_PRECISION_FAST);
    shared[0] = start(model, 0);
    shared[1] = start(model, 0);
    pthread_t threads[THREADS];
    pthread_attr_t small_stack;
    CHECK(pthread_attr_init(&small_stack) == 0 && pthread_attr_setstacksize(&small_stack, 256 << 10) == 0);
    for (size_t i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], &small_stack, work, (void *)i) == 0);
    for (size_t i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);

    tenon_sequence *fives = start(model, 0);
    for (int i = 0; i < THREADS; i++) {
        tenon_sequence *alone = start(model, STEPS);
        for (int step = 0; step < STEPS; step++) {
            OK(tenon_decode(alone, i + step));
            OK(tenon_decode(fives, 5));
        }
        CHECK(same_logits(alone, own[i]));
        tenon_sequence_free(alone);
        tenon_sequence_free(own[i]);
    }
    CHECK(same_logits(fives, shared[0]) && same_logits(fives, shared[1]));
    tenon_sequence_free(fives);
    // The rest stays alive: exiting with live handles must be clean.
    return 0;
}
