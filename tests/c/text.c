// The text calls and sampling, on SmolLM2.
#include "check.h"

enum { END_OF_TURN = 2, CONTROL_TOKENS = 17, SAMPLED = 12 };

static tenon_model *model;

static int32_t first_token(const char *text, uint32_t flags) {
    tenon_tokens *tokens;
    OK(tenon_tokenize(model, text, strlen(text), flags, &tokens));
    int32_t token = tenon_tokens_data(tokens)[0];
    tenon_tokens_free(tokens);
    return token;
}

static void text_comes_back_whole(void) {
    const char text[] = "Grüße,\0 世界 👩‍👩‍👧";
    char joined[sizeof text] = {0};
    size_t length = 0;
    tenon_tokens *tokens;
    tenon_text *piece;
    tenon_detokenizer *detokenizer;
    OK(tenon_tokenize(model, text, sizeof text - 1, 0, &tokens));
    OK(tenon_detokenize(model, tenon_tokens_data(tokens), tenon_tokens_count(tokens), &piece));
    CHECK(tenon_text_length(piece) == sizeof text - 1 && memcmp(tenon_text_data(piece), text, sizeof text) == 0);
    tenon_text_free(piece);

    OK(tenon_detokenizer_create(model, &detokenizer));
    for (size_t i = 0; i < tenon_tokens_count(tokens); i++) {
        FAILS(tenon_detokenizer_push(detokenizer, -5, &piece), INVALID_ARGUMENT, "token -5");
        OK(tenon_detokenizer_push(detokenizer, tenon_tokens_data(tokens)[i], &piece));
        CHECK(length + tenon_text_length(piece) < sizeof text);
        memcpy(joined + length, tenon_text_data(piece), tenon_text_length(piece));
        length += tenon_text_length(piece);
        tenon_text_free(piece);
    }
    OK(tenon_detokenizer_finish(detokenizer, &piece));
    CHECK(tenon_text_length(piece) == 0 && memcmp(joined, text, sizeof text) == 0);
    tenon_text_free(piece);
    tenon_detokenizer_free(detokenizer);
    tenon_tokens_free(tokens);
}

static void sample(uint64_t seed, int32_t *out) {
    const char *chat = "[{\"role\": \"user\", \"content\": \"Tell me a story.\"}]";
    tenon_sampler_options options = {.size = sizeof options, .temperature = 1.5f, .top_k = 40, .seed = seed};
    tenon_sampler *sampler;
    tenon_tokens *prompt;
    tenon_sequence *sequence = start(model, 0);
    OK(tenon_sampler_create(&options, &sampler));
    OK(tenon_tokenize_chat(model, chat, strlen(chat), &prompt));
    OK(tenon_prefill(sequence, tenon_tokens_data(prompt), tenon_tokens_count(prompt)));
    for (int i = 0; i < SAMPLED; i++) {
        OK(tenon_sample(sampler, sequence, &out[i]));
        OK(tenon_decode(sequence, out[i]));
    }
    tenon_tokens_free(prompt);
    tenon_sampler_free(sampler);
    tenon_sequence_free(sequence);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    model = load(argv[1], TENON_WEIGHTS_Q8, TENON_PRECISION_FAST);
    text_comes_back_whole();
    CHECK(first_token("<|im_end|>", 0) >= CONTROL_TOKENS);
    CHECK(first_token("<|im_end|>", TENON_TOKENIZE_CONTROL_TOKENS) == END_OF_TURN);
    CHECK(tenon_model_is_end_token(model, END_OF_TURN) && !tenon_model_is_end_token(model, 100));

    tenon_tokens *tokens;
    tenon_text *text;
    const char *chat = "[{\"role\": \"system\", \"content\": \"Hi\"}]";
    OK(tenon_render_chat(model, chat, strlen(chat), &text));
    CHECK(strcmp(tenon_text_data(text), "<|im_start|>system\nHi<|im_end|>\n<|im_start|>assistant\n") == 0);
    tenon_text_free(text);
    FAILS(tenon_tokenize(model, "a\xff", 2, 0, &tokens), INVALID_ARGUMENT, "UTF-8");
    FAILS(tenon_tokenize(model, "a", 1, 8, &tokens), INVALID_ARGUMENT, "flags");
    FAILS(tenon_tokenize_chat(model, chat, 5, &tokens), INVALID_ARGUMENT, "JSON");

    int32_t first[SAMPLED], again[SAMPLED], other[SAMPLED];
    sample(1, first);
    sample(1, again);
    sample(2, other);
    CHECK(memcmp(first, again, sizeof first) == 0 && memcmp(first, other, sizeof first) != 0);
    tenon_model_free(model);
    return 0;
}
