// A program as a user of version 0.1 wrote it, against the header beside it. Neither file may ever change.
//   client SMOLLM_FOLDER
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tenon.h"

#define EXPECT(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d failed\n", __LINE__), exit(1)))

static int32_t count_rows(void *user_data, float *rows, size_t count, size_t width, size_t position) {
    *(size_t *)user_data += count;
    return !(rows && width == 576 && position == 0);
}

static void sequences(tenon_model *model) {
    const char *text = "The capital of France is";
    size_t seen = 0;
    tenon_flow *flow;
    tenon_model *watched;
    tenon_flow_options flow_options = {.size = sizeof flow_options, .output = TENON_OUTPUT_LOGITS};
    EXPECT(!tenon_flow_create(model, &flow_options, &flow) &&
           !tenon_flow_call(flow, 1, "count", count_rows, &seen, NULL));
    EXPECT(!tenon_flow_build(flow, &watched));

    tenon_tokens *tokens;
    tenon_sequence *sequence, *fork;
    tenon_outputs *outputs;
    tenon_sequence_options options = {.size = sizeof options, .max_tokens = 5};
    EXPECT(!tenon_tokenize(model, text, strlen(text), 0, &tokens) &&
           !tenon_sequence_create(watched, &options, &sequence));
    tenon_input input = {
        .size = sizeof input, .tokens = tenon_tokens_data(tokens), .count = tenon_tokens_count(tokens)};
    EXPECT(!tenon_forward(sequence, &input, &outputs) && seen == 5);
    EXPECT(tenon_outputs_rows(outputs).count == 5 &&
           tenon_outputs_rows(outputs).width == tenon_model_vocab_size(model));
    tenon_error *full = tenon_decode(sequence, 1);
    EXPECT(tenon_error_code(full) == TENON_ERROR_CONTEXT_FULL);

    int32_t token;
    tenon_sampler *sampler;
    tenon_text *word;
    tenon_sampler_options sampling = {.size = sizeof sampling, .temperature = 2, .top_k = 1, .seed = 1};
    EXPECT(!tenon_sequence_fork(sequence, NULL, &fork) && !tenon_sampler_create(&sampling, &sampler));
    EXPECT(!tenon_sample(sampler, fork, &token) && !tenon_detokenize(model, &token, 1, &word));
    EXPECT(!strcmp(tenon_text_data(word), " Paris"));
}

static void generation(tenon_model *model) {
    const char *chat = "[{\"role\": \"user\", \"content\": \"What is the capital of France?\"}]";
    char answer[16] = "";
    tenon_generator *generator;
    tenon_request *request;
    tenon_piece *piece;
    tenon_generator_options limits = {.size = sizeof limits, .context_tokens = 100};
    tenon_request_options options = {.size = sizeof options, .top_logprobs = 2, .regex = "Rome|Paris"};
    EXPECT(!tenon_generator_create(model, &limits, &generator) && tenon_generator_context_tokens(generator) == 100);
    EXPECT(!tenon_generator_start_chat(generator, chat, strlen(chat), &options, &request));
    do {
        EXPECT(!tenon_request_pull(request, &piece) && piece && piece->top_logprob_count == 2);
        strncat(answer, piece->text, sizeof answer - 1 - strlen(answer));
    } while (!piece->finish);
    tenon_counters counters = {.size = sizeof counters};
    EXPECT(!strcmp(answer, "Paris") && piece->finish == TENON_FINISH_END &&
           !tenon_generator_counters(generator, &counters));
    EXPECT(counters.finished_requests == 1 && counters.generated_tokens == piece->usage->generated_tokens);
}

int main(int argc, char **argv) {
    tenon_engine *engine;
    tenon_model *model;
    tenon_engine_options engine_options = {.size = sizeof engine_options, .device = TENON_DEVICE_CPU, .threads = 1};
    tenon_model_options options = {.size = sizeof options, .weights = TENON_WEIGHTS_Q8};
    EXPECT(argc == 2 && !tenon_engine_create(&engine_options, &engine) &&
           !tenon_model_load(engine, argv[1], &options, &model));
    sequences(model);
    generation(model);
    return 0;
}
