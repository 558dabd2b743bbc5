// Times prefill and decode through the C ABI, and prints tokens a second as JSON.
//   speed MODEL_FOLDER stored|q8|q4 THREADS PREFILL_TOKENS DECODE_STEPS DEPTH BATCH
// Every step fetches all its logits.
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

#include "common.h"

static tenon_model *model;
static size_t vocab;
static float *logits;

static int32_t *random_tokens(size_t count) {
    int32_t *tokens = malloc((count + 1) * sizeof *tokens);
    for (size_t i = 0; i < count; i++) tokens[i] = (int32_t)((size_t)rand() % vocab);
    return tokens;
}

static tenon_sequence *start(size_t depth, size_t more) {
    tenon_sequence *sequence;
    tenon_sequence_options options = {.size = sizeof options, .max_tokens = depth + more};
    int32_t *tokens = random_tokens(depth);
    check(tenon_sequence_create(model, &options, &sequence));
    if (depth) check(tenon_prefill(sequence, tokens, depth));
    free(tokens);
    return sequence;
}

static double prefill_rate(size_t count) {
    double began = now();
    tenon_sequence *sequence = start(count, 0);
    check(tenon_sequence_logits(sequence, logits, vocab));
    double seconds = now() - began;
    tenon_sequence_free(sequence);
    return (double)count / seconds;
}

static double decode_rate(size_t steps, size_t depth, size_t batch) {
    tenon_sequence **sequences = malloc(batch * sizeof *sequences);
    int32_t *tokens = random_tokens(steps * batch);
    for (size_t i = 0; i < batch; i++) sequences[i] = start(depth, steps);
    double began = now();
    for (size_t step = 0; step < steps; step++) {
        check(tenon_decode_batch(sequences, tokens + step * batch, batch));
        for (size_t i = 0; i < batch; i++) check(tenon_sequence_logits(sequences[i], logits, vocab));
    }
    double seconds = now() - began;
    for (size_t i = 0; i < batch; i++) tenon_sequence_free(sequences[i]);
    free(sequences);
    free(tokens);
    return (double)(steps * batch) / seconds;
}

int main(int argc, char **argv) {
    if (argc != 8) {
        fprintf(stderr, "usage: %s MODEL stored|q8|q4 THREADS PREFILL DECODE DEPTH BATCH\n", argv[0]);
        return 2;
    }
    size_t prefill = strtoul(argv[4], NULL, 10), steps = strtoul(argv[5], NULL, 10);
    size_t depth = strtoul(argv[6], NULL, 10), batch = strtoul(argv[7], NULL, 10);
    tenon_engine_options engine_options = {.size = sizeof engine_options, .threads = (uint32_t)atoi(argv[3])};
    tenon_model_options options = {.size = sizeof options};
    if (strcmp(argv[2], "q8") == 0) options.weights = TENON_WEIGHTS_Q8;
    if (strcmp(argv[2], "q4") == 0) options.weights = TENON_WEIGHTS_Q4;

    tenon_engine *engine;
    double began = now();
    check(tenon_engine_create(&engine_options, &engine));
    check(tenon_model_load(engine, argv[1], &options, &model));
    printf("{\"load_seconds\": %.3f", now() - began);
    vocab = tenon_model_vocab_size(model);
    logits = malloc(vocab * sizeof *logits);

    // One short run first, as the peers' benchmarks make.
    prefill_rate(prefill > 256 ? 256 : prefill + 1);
    if (prefill) printf(", \"prefill\": %.2f", prefill_rate(prefill));
    if (steps) printf(", \"decode\": %.2f", decode_rate(steps, depth, batch));
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    printf(", \"peak_bytes\": %ld}\n", usage.ru_maxrss * 1024);

    free(logits);
    tenon_model_free(model);
    tenon_engine_free(engine);
    return 0;
}
