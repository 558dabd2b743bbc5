// A prompt of any length is taken whole or not at all, and what befalls it leaves the others as they were.
//   prompts LLAMA_FIXTURE RECURRENT_FIXTURE
#include <math.h>

#include "check.h"

// CHUNK is the most tokens in a step on the CPU.
enum { CHUNK = 256, LONGEST = 10 * CHUNK, ANSWER = 8 };
static int32_t tokens[LONGEST + 1];

static void lengths_around_a_chunk_equal_short_calls(tenon_model *model) {
    size_t lengths[] = {1, CHUNK - 1, CHUNK, CHUNK + 1, LONGEST};
    tenon_sequence *in_parts = start(model, 0);
    FAILS(tenon_prefill(in_parts, tokens, 0), INVALID_ARGUMENT, "no tokens");
    for (int i = 0; i < 5; i++) {
        for (size_t at; (at = tenon_sequence_length(in_parts)) < lengths[i];) {
            OK(tenon_prefill(in_parts, tokens + at, lengths[i] - at < 100 ? lengths[i] - at : 100));
        }
        tenon_sequence *whole = start(model, lengths[i]);
        FAILS(tenon_prefill(whole, tokens, lengths[i] + 1), CONTEXT_FULL, "max_tokens");
        OK(tenon_prefill(whole, tokens, lengths[i]));
        CHECK(same_logits(whole, in_parts));
        tenon_sequence_free(whole);
    }
    tenon_sequence_free(in_parts);
}

static tenon_request *begin(tenon_generator *generator, const int32_t *prompt, size_t count) {
    tenon_request *request;
    tenon_request_options options = {
        .size = sizeof options, .max_tokens = ANSWER, .flags = TENON_REQUEST_GREEDY | TENON_REQUEST_IGNORE_END_TOKENS};
    OK(tenon_generator_start_tokens(generator, prompt, count, &options, &request));
    return request;
}

// The request must answer as a fresh sequence does. Appends the answer to `prompt`, and gives the cached tokens.
static size_t expect_fresh(tenon_model *model, tenon_request *request, int32_t *prompt, size_t count) {
    size_t cached = 0;
    tenon_sampler *greedy;
    tenon_sequence *fresh = start(model, 0);
    OK(tenon_sampler_create(NULL, &greedy));
    OK(tenon_prefill(fresh, prompt, count));
    for (size_t at = count; at < count + ANSWER; at++) {
        tenon_piece *piece;
        OK(tenon_sample(greedy, fresh, &prompt[at]));
        OK(tenon_decode(fresh, prompt[at]));
        OK(tenon_request_pull(request, &piece));
        CHECK(piece && piece->token == prompt[at]);
        if (piece->usage) cached = piece->usage->cached_tokens;
        tenon_piece_free(piece);
    }
    tenon_request_free(request);
    tenon_sequence_free(fresh);
    tenon_sampler_free(greedy);
    return cached;
}

static void the_next_turn_reads_only_what_is_new(tenon_model *model) {
    int32_t chat[200];
    memcpy(chat, tokens, sizeof chat);
    tenon_generator *generator;
    OK(tenon_generator_create(model, NULL, &generator));
    CHECK(expect_fresh(model, begin(generator, chat, 100), chat, 100) == 0);
    // An answer's last token was never run.
    CHECK(expect_fresh(model, begin(generator, chat, 150), chat, 150) == 100 + ANSWER - 1);
    // After an edit, every later state is stale.
    chat[120] ^= 1;
    CHECK(expect_fresh(model, begin(generator, chat, 170), chat, 170) <= 120);
    tenon_generator_free(generator);
}

static tenon_model *with_stage(tenon_model *model, tenon_stage_function function, void *user_data) {
    tenon_flow *flow;
    tenon_model *staged;
    OK(tenon_flow_create(model, NULL, &flow));
    for (size_t place = 0; place <= tenon_model_layers(model); place++) {
        OK(tenon_flow_call(flow, place, (char[]){'a' + place, 0}, function, user_data, NULL));
    }
    OK(tenon_flow_build(flow, &staged));
    tenon_flow_free(flow);
    return staged;
}

// Only a text this long becomes NaN.
enum { SPOILED = 40 };

static int32_t spoil(void *user_data, float *rows, size_t count, size_t width, size_t position) {
    (void)user_data;
    if (position + count >= SPOILED) rows[(count - 1) * width] = NAN;
    return 0;
}

static tenon_error *failure_of(tenon_request *request) {
    tenon_error *error;
    for (tenon_piece *piece; !(error = tenon_request_pull(request, &piece)) && piece;) tenon_piece_free(piece);
    tenon_request_free(request);
    return error;
}

static void nan_and_cancelling_spare_the_batch(tenon_model *model) {
    tenon_model *spoiling = with_stage(model, spoil, NULL);
    tenon_sequence *batch[] = {start(spoiling, 0), start(spoiling, 0)}, *alone = start(model, 0);
    OK(tenon_prefill(batch[0], tokens, SPOILED - 1));
    OK(tenon_decode_batch(batch, (int32_t[]){5, 5}, 2));
    OK(tenon_decode(alone, 5));
    FAILS(tenon_sequence_logits(batch[0], (float[MAX_VOCAB]){0}, MAX_VOCAB), NOT_FINITE, "");
    CHECK(same_logits(batch[1], alone));

    int32_t prompt[3 + ANSWER] = {5, 6, 7};
    tenon_generator *generator;
    OK(tenon_generator_create(spoiling, NULL, &generator));
    tenon_request *spoiled = begin(generator, tokens, SPOILED - 3), *cancelled = begin(generator, tokens + 1, 3);
    tenon_request *sound = begin(generator, prompt, 3);
    OK(tenon_generator_step(generator, SPOILED + 6, NULL));
    tenon_request_cancel(cancelled);
    expect_fresh(model, sound, prompt, 3);
    FAILS(failure_of(spoiled), NOT_FINITE, "");
    FAILS(failure_of(cancelled), CANCELLED, "cancelled");
    tenon_generator_free(generator);
    for (int i = 0; i < 2; i++) tenon_sequence_free(batch[i]);
    tenon_sequence_free(alone);
    tenon_model_free(spoiling);
}

typedef struct {
    tenon_cancel *cancel;
    int late_stages;
} interruption;

static int32_t cancel_in_second_chunk(void *user_data, float *rows, size_t count, size_t width, size_t position) {
    (void)rows, (void)count, (void)width;
    interruption *state = user_data;
    if (position >= CHUNK && !state->late_stages++) tenon_cancel_raise(state->cancel);
    return 0;
}

static void a_prefill_stops_within_a_layer(tenon_model *model) {
    interruption state = {0};
    OK(tenon_cancel_create(&state.cancel));
    tenon_model *watched = with_stage(model, cancel_in_second_chunk, &state);
    tenon_sequence *sequence = start(watched, 0), *fresh = start(model, 0);
    FAILS(tenon_prefill_cancellable(sequence, tokens, LONGEST, state.cancel), CANCELLED, "cancelled");
    CHECK(state.late_stages <= 2 && tenon_sequence_length(sequence) == 0);
    OK(tenon_prefill(sequence, tokens + 1, 9));
    OK(tenon_prefill(fresh, tokens + 1, 9));
    CHECK(same_logits(sequence, fresh));
    tenon_sequence_free(sequence);
    tenon_sequence_free(fresh);
    tenon_model_free(watched);
    tenon_cancel_free(state.cancel);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    for (int index = 0; index < LONGEST; index++) tokens[index] = index * 37 % 101;
    for (int i = 1; i <= 2; i++) {
        tenon_model *model = load(argv[i], TENON_WEIGHTS_STORED, TENON_PRECISION_FAST);
        lengths_around_a_chunk_equal_short_calls(model);
        the_next_turn_reads_only_what_is_new(model);
        nan_and_cancelling_spare_the_batch(model);
        a_prefill_stops_within_a_layer(model);
        tenon_model_free(model);
    }
    return 0;
}
