// 32 threads start, cancel, fork, rewind, restore and free at random, under a memory cap. Every answer must be that of
// a plain run, and memory must stay flat.
//   soak FIXTURE [SECONDS]
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>
#include <time.h>

#include "check.h"
#include "process.h"

enum {
    THREADS = 32,
    ACTIONS = 4,
    WARM_ROUNDS = 3,
    LEAST_ROUNDS = 8,
    TEXTS = 12,
    SHARED = 70,
    LONGEST = 90,
    ANSWER = 12
};

static tenon_model *model;
static tenon_generator *generator;
// All texts start alike. Each is a prompt, then its greedy answer.
static int32_t texts[TEXTS][LONGEST + ANSWER];
static tenon_sequence *start_of_all, *finished[TEXTS];

static size_t prompt_length(int text) { return LONGEST - (size_t)text; }

static void generate(int text, unsigned *seed) {
    tenon_request *request;
    tenon_request_options options = {.size = sizeof options, .max_tokens = ANSWER, .flags = TENON_REQUEST_GREEDY};
    tenon_error *error = tenon_generator_start_tokens(generator, texts[text], prompt_length(text), &options, &request);
    if (error) {
        FAILS(error, BUSY, "queue is full");
        return;
    }
    int cancel_at = rand_r(seed) % (3 * ANSWER), free_at = rand_r(seed) % (3 * ANSWER);
    for (int index = 0; index != free_at; index++) {
        tenon_piece *piece;
        if (index == cancel_at) tenon_request_cancel(request);
        error = tenon_request_pull(request, &piece);
        if (error) {
            CHECK(index >= cancel_at);
            FAILS(error, CANCELLED, "cancelled");
            break;
        }
        if (!piece) {
            CHECK(index == ANSWER || tenon_model_is_end_token(model, texts[text][prompt_length(text) + index - 1]));
            break;
        }
        CHECK(index < ANSWER && piece->token == texts[text][prompt_length(text) + index]);
        tenon_piece_free(piece);
    }
    tenon_request_free(request);
}

static void branch(int text, unsigned *seed) {
    tenon_sequence *sequence;
    int other = rand_r(seed) % TEXTS;
    if (rand_r(seed) % 2) {
        OK(tenon_sequence_fork(rand_r(seed) % 2 ? start_of_all : finished[other], NULL, &sequence));
    } else {
        size_t size = tenon_sequence_saved_size(finished[other]);
        void *state = malloc(size);
        OK(tenon_sequence_save(finished[other], state, size, NULL));
        OK(tenon_sequence_restore(model, state, size, NULL, &sequence));
        free(state);
    }
    size_t kept = SHARED - (size_t)(rand_r(seed) % 9);
    OK(tenon_sequence_rewind(sequence, kept));
    OK(tenon_prefill(sequence, texts[text] + kept, prompt_length(text) + ANSWER - kept));
    CHECK(same_logits(sequence, finished[text]));
    tenon_sequence_free(sequence);
}

static void *work(void *argument) {
    unsigned seed = (unsigned)(size_t)argument;
    for (int action = 0; action < ACTIONS; action++)
        (rand_r(&seed) % 4 ? generate : branch)(rand_r(&seed) % TEXTS, &seed);
    return NULL;
}

static void find_answers(void) {
    tenon_sampler *greedy;
    OK(tenon_sampler_create(NULL, &greedy));
    for (int text = 0; text < TEXTS; text++) {
        for (int at = 0; at < LONGEST; at++) texts[text][at] = (at * 37 + (at < SHARED ? 0 : text)) % 100;
        finished[text] = start(model, LONGEST + ANSWER);
        OK(tenon_prefill(finished[text], texts[text], prompt_length(text)));
        for (size_t at = prompt_length(text); at < prompt_length(text) + ANSWER; at++) {
            OK(tenon_sample(greedy, finished[text], &texts[text][at]));
            OK(tenon_decode(finished[text], texts[text][at]));
        }
    }
    start_of_all = start(model, LONGEST + ANSWER);
    OK(tenon_prefill(start_of_all, texts[0], SHARED));
    tenon_sampler_free(greedy);
}

int main(int argc, char **argv) {
    CHECK(argc >= 2);
    time_t end = time(NULL) + (argc > 2 ? atol(argv[2]) : 0);
    if (!IS_SANITIZED) CHECK(setrlimit(RLIMIT_DATA, &(struct rlimit){512 << 20, 512 << 20}) == 0);
    model = load(argv[1], TENON_WEIGHTS_Q8, TENON_PRECISION_FAST);
    tenon_generator_options options = {
        .size = sizeof options, .context_tokens = 128, .memory_bytes = 2 << 20, .max_queued = 8, .max_running = 12};
    OK(tenon_generator_create(model, &options, &generator));
    find_answers();

    pthread_attr_t small_stack;
    CHECK(pthread_attr_init(&small_stack) == 0 && pthread_attr_setstacksize(&small_stack, 256 << 10) == 0);
    long warm_bytes = 0;
    tenon_counters counters = {.size = sizeof counters};
    for (size_t round = 1; round <= LEAST_ROUNDS || time(NULL) < end; round++) {
        pthread_t threads[THREADS];
        for (size_t i = 0; i < THREADS; i++)
            CHECK(pthread_create(&threads[i], &small_stack, work, (void *)(round * THREADS + i)) == 0);
        for (size_t i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
        OK(tenon_generator_counters(generator, &counters));
        CHECK(counters.memory_bytes <= options.memory_bytes);
        malloc_trim(0);
        if (round == WARM_ROUNDS) warm_bytes = resident_bytes();
        CHECK(IS_SANITIZED || round < WARM_ROUNDS || resident_bytes() - warm_bytes < 8 << 20);
    }
    CHECK(counters.finished_requests > 0 && counters.failed_requests > 0 && counters.cache_hits > 0);

    for (int text = 0; text < TEXTS; text++) tenon_sequence_free(finished[text]);
    tenon_sequence_free(start_of_all);
    tenon_generator_free(generator);
    tenon_model_free(model);
    return 0;
}
