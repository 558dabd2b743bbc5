// Streams a model's answer to a chat.
//   answer MODEL_FOLDER '[{"role": "user", "content": "Why is the sky blue?"}]'
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tenon.h>

enum { MAX_ANSWER_TOKENS = 256 };

static void check(tenon_error *error) {
    if (error) {
        fprintf(stderr, "error: %s\n", tenon_error_message(error));
        tenon_error_free(error);
        exit(1);
    }
}

static void show(tenon_text *piece) {
    fwrite(tenon_text_data(piece), 1, tenon_text_length(piece), stdout);
    fflush(stdout);
    tenon_text_free(piece);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL_FOLDER MESSAGES_JSON\n", argv[0]);
        return 2;
    }
    tenon_engine *engine;
    tenon_model *model;
    tenon_sequence *sequence;
    tenon_sampler *sampler;
    tenon_detokenizer *detokenizer;
    tenon_tokens *prompt;
    tenon_text *piece;
    check(tenon_engine_create(NULL, &engine));
    check(tenon_model_load(engine, argv[1], NULL, &model));
    check(tenon_sequence_create(model, NULL, &sequence));
    check(tenon_sampler_create(NULL, &sampler));
    check(tenon_detokenizer_create(model, &detokenizer));

    check(tenon_tokenize_chat(model, argv[2], strlen(argv[2]), &prompt));
    check(tenon_prefill(sequence, tenon_tokens_data(prompt), tenon_tokens_count(prompt)));
    for (int count = 0; count < MAX_ANSWER_TOKENS; count++) {
        int32_t token;
        check(tenon_sample(sampler, sequence, &token));
        if (tenon_model_is_end_token(model, token)) break;
        check(tenon_detokenizer_push(detokenizer, token, &piece));
        show(piece);
        check(tenon_decode(sequence, token));
    }
    check(tenon_detokenizer_finish(detokenizer, &piece));
    show(piece);
    putchar('\n');

    tenon_tokens_free(prompt);
    tenon_detokenizer_free(detokenizer);
    tenon_sampler_free(sampler);
    tenon_sequence_free(sequence);
    tenon_model_free(model);
    tenon_engine_free(engine);
    return 0;
}
