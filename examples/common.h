// What the samples on flows share. They end at the first error, and leave freeing to the system.
#ifndef COMMON_H
#define COMMON_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tenon.h>

static inline void check(tenon_error *error) {
    if (error) {
        fprintf(stderr, "error: %s\n", tenon_error_message(error));
        exit(1);
    }
}

static inline tenon_model *load(const char *folder) {
    tenon_engine *engine;
    tenon_model *model;
    check(tenon_engine_create(NULL, &engine));
    check(tenon_model_load(engine, folder, NULL, &model));
    return model;
}

static inline tenon_model *build(const tenon_flow *flow) {
    tenon_model *model;
    check(tenon_flow_build(flow, &model));
    return model;
}

// A new sequence that holds `text`. `outputs` receives what the model's flow put out for it.
static inline tenon_sequence *read_text(tenon_model *model, const char *text, tenon_outputs **outputs) {
    tenon_tokens *tokens;
    tenon_sequence *sequence;
    check(tenon_tokenize(model, text, strlen(text), 0, &tokens));
    check(tenon_sequence_create(model, NULL, &sequence));
    tenon_input input = {
        .size = sizeof input, .tokens = tenon_tokens_data(tokens), .count = tenon_tokens_count(tokens)};
    check(tenon_forward(sequence, &input, outputs));
    return sequence;
}

static inline const float *last_row(tenon_rows rows) { return rows.values + (rows.count - 1) * rows.width; }

static inline const char *text_of(tenon_model *model, const int32_t *tokens, size_t count) {
    tenon_text *text;
    check(tenon_detokenize(model, tokens, count, &text));
    return tenon_text_data(text);
}

#endif
