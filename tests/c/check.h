// What the C tests share. A failed check prints its place and ends the program.
#ifndef CHECK_H
#define CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tenon.h>

#define CHECK(condition) check(condition, __FILE__, __LINE__, #condition)
#define OK(...) expect(__VA_ARGS__, TENON_OK, "", __FILE__, __LINE__)
// The call fails with this code, and its message contains `cause`.
#define FAILS(call, code, cause) expect(call, TENON_ERROR_##code, cause, __FILE__, __LINE__)

static inline void check(bool holds, const char *file, int line, const char *what) {
    if (!holds) {
        fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
        exit(1);
    }
}

static inline void expect(tenon_error *error, uint32_t code, const char *cause, const char *file, int line) {
    const char *message = tenon_error_message(error);
    check(tenon_error_code(error) == code && strstr(message, cause), file, line, error ? message : "no error");
    tenon_error_free(error);
}

// Frees the engine's handle at once: the model must keep it alive.
static inline tenon_model *load_on(uint32_t device, const char *folder, uint32_t weights, uint32_t precision) {
    tenon_engine *engine;
    tenon_model *model;
    tenon_model_options options = {.size = sizeof options, .weights = weights, .precision = precision};
    OK(tenon_engine_create(&(tenon_engine_options){.size = sizeof(tenon_engine_options), .device = device}, &engine));
    OK(tenon_model_load(engine, folder, &options, &model));
    tenon_engine_free(engine);
    return model;
}

static inline tenon_model *load(const char *folder, uint32_t weights, uint32_t precision) {
    return load_on(TENON_DEVICE_AUTO, folder, weights, precision);
}

static inline tenon_sequence *start(tenon_model *model, size_t max_tokens) {
    tenon_sequence *sequence;
    tenon_sequence_options options = {.size = sizeof options, .max_tokens = max_tokens};
    OK(tenon_sequence_create(model, &options, &sequence));
    return sequence;
}

// The fixtures' vocabularies are at most this large.
enum { MAX_VOCAB = 256 };

static inline bool same_logits(tenon_sequence *a, tenon_sequence *b) {
    float first[MAX_VOCAB] = {0}, second[MAX_VOCAB] = {0};
    OK(tenon_sequence_logits(a, first, MAX_VOCAB));
    OK(tenon_sequence_logits(b, second, MAX_VOCAB));
    return memcmp(first, second, sizeof first) == 0;
}

#endif
