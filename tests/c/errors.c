// Bad input gets an error that names the cause, and changes nothing.
#include "check.h"

static void null_pointers(tenon_engine *engine, tenon_model *model, const char *folder) {
    tenon_model *no_model = NULL;
    tenon_sequence *sequence = start(model, 4), *no_sequence = NULL;
    int32_t token = 1;
    float logit;
    FAILS(tenon_engine_create(NULL, NULL), INVALID_ARGUMENT, "`out`");
    FAILS(tenon_model_load(NULL, folder, NULL, &no_model), INVALID_ARGUMENT, "`engine`");
    FAILS(tenon_model_load(engine, NULL, NULL, &no_model), INVALID_ARGUMENT, "`path`");
    FAILS(tenon_model_load(engine, folder, NULL, NULL), INVALID_ARGUMENT, "`out`");
    FAILS(tenon_sequence_create(NULL, NULL, &no_sequence), INVALID_ARGUMENT, "`model`");
    FAILS(tenon_prefill(NULL, &token, 1), INVALID_ARGUMENT, "`sequence`");
    FAILS(tenon_prefill(sequence, NULL, 1), INVALID_ARGUMENT, "`tokens`");
    FAILS(tenon_decode(NULL, 1), INVALID_ARGUMENT, "`sequence`");
    FAILS(tenon_decode_batch(NULL, &token, 1), INVALID_ARGUMENT, "`sequences`");
    FAILS(tenon_decode_batch(&no_sequence, &token, 1), INVALID_ARGUMENT, "`sequences[0]`");
    FAILS(tenon_sequence_logits(NULL, &logit, 1), INVALID_ARGUMENT, "`sequence`");
    FAILS(tenon_sequence_logits(sequence, NULL, MAX_VOCAB), INVALID_ARGUMENT, "`out`");
    FAILS(tenon_sample(NULL, sequence, &token), INVALID_ARGUMENT, "`sampler`");
    CHECK(!no_model && !no_sequence && token == 1 && tenon_sequence_length(sequence) == 0);
    CHECK(tenon_model_vocab_size(NULL) == 0 && tenon_sequence_length(NULL) == 0 && !*tenon_error_message(NULL));
    tenon_sequence_free(sequence);
    tenon_error_free(NULL);
    tenon_sequence_free(NULL);
    tenon_model_free(NULL);
    tenon_engine_free(NULL);
}

static void options_of_any_version(tenon_engine *engine, const char *folder) {
    tenon_engine *made = NULL;
    tenon_model *model = NULL;
    struct {
        tenon_engine_options known;
        uint64_t newer;
    } longer = {{.size = sizeof longer, .device = TENON_DEVICE_CPU, .threads = 1}, 1};
    FAILS(tenon_engine_create(&longer.known, &made), UNSUPPORTED, "field");
    longer.newer = 0;
    OK(tenon_engine_create(&longer.known, &made));
    CHECK(tenon_engine_device(made) == TENON_DEVICE_CPU && strstr(tenon_engine_description(made), "1 thread"));
    tenon_engine_free(made);

    tenon_engine_options options = {.size = 0, .device = 77};
    FAILS(tenon_engine_create(&options, &made), INVALID_ARGUMENT, "`size`");
    options.size = sizeof options;
    FAILS(tenon_engine_create(&options, &made), INVALID_ARGUMENT, "`device` is 77");
    options.size = offsetof(tenon_engine_options, device);
    OK(tenon_engine_create(&options, &made));
    tenon_engine_free(made);

    tenon_model_options settings = {.size = sizeof settings, .weights = 3};
    FAILS(tenon_model_load(engine, folder, &settings, &model), INVALID_ARGUMENT, "`weights` is 3");
    FAILS(tenon_model_load(engine, "/no/such/model", NULL, &model), IO, "/no/such/model");
    CHECK(!model);
}

static void bad_tokens(tenon_model *model) {
    tenon_sequence *sequence = start(model, 4), *twin = start(model, 4), *made = NULL;
    float logits[MAX_VOCAB] = {7};
    FAILS(tenon_sequence_logits(sequence, logits, MAX_VOCAB), INVALID_ARGUMENT, "empty");
    OK(tenon_prefill(sequence, (int32_t[]){1, 2}, 2));
    OK(tenon_prefill(twin, (int32_t[]){1, 2}, 2));

    FAILS(tenon_sequence_logits(sequence, logits, MAX_VOCAB - 1), INVALID_ARGUMENT, "256 logits");
    FAILS(tenon_prefill(sequence, NULL, 0), INVALID_ARGUMENT, "no tokens");
    FAILS(tenon_prefill(sequence, (int32_t[]){1}, SIZE_MAX), INVALID_ARGUMENT, "elements");
    FAILS(tenon_prefill(sequence, ((int32_t[]){3, 256}), 2), INVALID_ARGUMENT, "token 256");
    FAILS(tenon_decode(sequence, -1), INVALID_ARGUMENT, "token -1");
    FAILS(tenon_prefill(sequence, ((int32_t[]){3, 4, 5}), 3), CONTEXT_FULL, "max_tokens is 4");
    FAILS(tenon_decode_batch(((tenon_sequence *[]){sequence, sequence}), ((int32_t[]){3, 3}), 2), INVALID_ARGUMENT, "same");
    FAILS(tenon_decode_batch(((tenon_sequence *[]){sequence, twin}), ((int32_t[]){3, 999}), 2), INVALID_ARGUMENT, "999");
    CHECK(logits[0] == 7 && tenon_sequence_length(sequence) == 2 && same_logits(sequence, twin));

    OK(tenon_prefill(sequence, (int32_t[]){3, 4}, 2));
    FAILS(tenon_decode(sequence, 5), CONTEXT_FULL, "holds 4");
    tenon_sequence_options absurd = {.size = sizeof absurd, .max_tokens = SIZE_MAX};
    FAILS(tenon_sequence_create(model, &absurd, &made), INVALID_ARGUMENT, "4096");
    tenon_tokens *tokens;
    FAILS(tenon_tokenize(model, "a", 1, 0, &tokens), UNSUPPORTED, "tokenizer.json");
    tenon_sequence_free(sequence);
    tenon_sequence_free(twin);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    tenon_engine *engine;
    tenon_model *model;
    OK(tenon_engine_create(NULL, &engine));
    OK(tenon_model_load(engine, argv[1], NULL, &model));
    null_pointers(engine, model, argv[1]);
    options_of_any_version(engine, argv[1]);
    bad_tokens(model);
    tenon_model_free(model);
    tenon_engine_free(engine);
    return 0;
}
