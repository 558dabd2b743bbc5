// Generation through the C ABI, on SmolLM2-135M: every option and field crosses, and handles behave.
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

#define OPTIONS(...) (&(tenon_request_options){.size = sizeof(tenon_request_options), __VA_ARGS__})

static const char SKY[] = "[{\"role\": \"user\", \"content\": \"Why is the sky blue?\"}]";
// The start of what transformers answers.
static const char RAYLEIGH[] = "The sky is blue because of a process called Rayleigh scattering";

static tenon_model *model;
static tenon_generator *generator;

typedef struct {
    char text[1024];
    uint32_t finish;
    tenon_usage usage;
} answer;

static void add(answer *out, tenon_piece *piece) {
    CHECK(!out->finish && strlen(piece->text) == piece->text_length && !piece->usage == !piece->finish);
    CHECK(strlen(out->text) + piece->text_length < sizeof out->text);
    strcat(out->text, piece->text);
    if ((out->finish = piece->finish)) out->usage = *piece->usage;
    tenon_piece_free(piece);
}

static answer read_all(tenon_request *request) {
    answer out = {0};
    for (tenon_piece *piece; OK(tenon_request_pull(request, &piece)), piece;) add(&out, piece);
    tenon_request_free(request);
    return out;
}

static tenon_request *begin(const char *chat, const tenon_request_options *options) {
    tenon_request *request;
    OK(tenon_generator_start_chat(generator, chat, strlen(chat), options, &request));
    return request;
}

static answer ask(const tenon_request_options *options) { return read_all(begin(SKY, options)); }

static bool gives(const tenon_request_options *options, const char *text, uint32_t finish) {
    answer got = ask(options);
    return strcmp(got.text, text) == 0 && got.finish == finish;
}

static void prompts_of_every_kind(void) {
    answer got = ask(OPTIONS(.max_tokens = 12));
    CHECK(strcmp(got.text, RAYLEIGH) == 0 && got.finish == TENON_FINISH_LENGTH);
    CHECK(got.usage.prompt_tokens == 36 && got.usage.cached_tokens == 0 && got.usage.generated_tokens == 12);
    CHECK(got.usage.first_token_seconds > 0 && got.usage.total_seconds > got.usage.first_token_seconds);

    tenon_request *request;
    tenon_tokens *tokens;
    OK(tenon_tokenize_chat(model, SKY, strlen(SKY), &tokens));
    OK(tenon_generator_start_tokens(generator, tenon_tokens_data(tokens), 36, OPTIONS(.max_tokens = 12), &request));
    tenon_tokens_free(tokens);
    got = read_all(request);
    CHECK(strcmp(got.text, RAYLEIGH) == 0 && got.usage.cached_tokens == 35);

    tenon_conversation *chat;
    OK(tenon_conversation_create(&chat));
    OK(tenon_conversation_append(chat, "user", "Why is the ", 11));
    OK(tenon_conversation_append(chat, "user", "sky blue?", 9));
    FAILS(tenon_conversation_append(chat, "user", "\xff", 1), INVALID_ARGUMENT, "UTF-8");
    OK(tenon_generator_start_conversation(generator, chat, OPTIONS(.max_tokens = 12), &request));
    tenon_conversation_free(chat);
    CHECK(strcmp(read_all(request).text, RAYLEIGH) == 0);

    const char *count = "1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2, 3,";
    for (uint32_t flags = 0; flags <= TENON_REQUEST_NO_DRAFTING; flags += TENON_REQUEST_NO_DRAFTING) {
        OK(tenon_generator_start_text(generator, count, strlen(count), OPTIONS(.max_tokens = 9, .flags = flags),
                                      &request));
        got = read_all(request);
        CHECK(strcmp(got.text, " 1, 2, 3,") == 0 && (got.usage.accepted_tokens > 0) == !flags);
    }
}

static void options_cross(void) {
    CHECK(gives(OPTIONS(.stop_strings = (const char *[]){"never", "lue be"}, .stop_string_count = 2), "The sky is b",
                TENON_FINISH_STOP));
    CHECK(gives(OPTIONS(.stop_tokens = (int32_t[]){4461}, .stop_token_count = 1), "The sky is", TENON_FINISH_STOP));
    CHECK(gives(OPTIONS(.regex = "Light 🌍"), "Light 🌍", TENON_FINISH_END));
    CHECK(gives(OPTIONS(.grammar = "start: \"a\" \"b\""), "ab", TENON_FINISH_END));
    CHECK(gives(OPTIONS(.json_schema = "{\"const\": 42}"), "42", TENON_FINISH_END));
    tenon_logit_bias end = {2, 100}, blue = {4461, 100};
    CHECK(gives(OPTIONS(.logit_bias = &end, .logit_bias_count = 1), "", TENON_FINISH_END));
    CHECK(gives(
        OPTIONS(.logit_bias = &end, .logit_bias_count = 1, .max_tokens = 2, .flags = TENON_REQUEST_IGNORE_END_TOKENS),
        "", TENON_FINISH_LENGTH));

    // Each of these settings tames a temperature that would otherwise give noise.
    tenon_request_options hot = *OPTIONS(.max_tokens = 3, .temperature = 9, .seed = 7), tamed[] = {hot, hot, hot, hot};
    tamed[0].flags = TENON_REQUEST_GREEDY, tamed[1].top_k = 1, tamed[2].top_p = 1e-6f, tamed[3].min_p = 1;
    for (int i = 0; i < 4; i++) CHECK(gives(&tamed[i], "The sky is", TENON_FINISH_LENGTH));
    answer noise = ask(&hot);
    hot.top_k = -1, hot.min_p = -1;
    CHECK(strcmp(noise.text, "The sky is") != 0 && gives(&hot, noise.text, TENON_FINISH_LENGTH));

    tenon_request_options biased = *OPTIONS(.max_tokens = 3, .logit_bias = &blue, .logit_bias_count = 1);
    tenon_request_options penalised[] = {biased, biased, biased};
    penalised[0].repetition_penalty = 1000, penalised[1].presence_penalty = 1000, penalised[2].frequency_penalty = 70;
    for (size_t times = 0; times < 3; times++) {
        answer got = ask(&penalised[times]);
        CHECK(strncmp(got.text, " blue blue", 5 * times) == 0 && strncmp(got.text + 5 * times, " blue", 5) != 0);
    }
}

static void pieces_carry_log_probabilities_and_calls(void) {
    tenon_piece *piece;
    tenon_request *request = begin(SKY, OPTIONS(.top_logprobs = 3));
    OK(tenon_request_pull(request, &piece));
    tenon_request_free(request);
    const tenon_logprob *top = piece->top_logprobs;
    CHECK(piece->top_logprob_count == 3 && top[0].token == piece->token && top[0].logprob == piece->logprob);
    CHECK(top[0].logprob > top[1].logprob && top[1].logprob > top[2].logprob &&
          expf(top[0].logprob) + expf(top[1].logprob) < 1);
    CHECK(piece->reasoning_length == 0 && !*piece->reasoning && !piece->tool_calls);
    tenon_piece_free(piece);

    const char *chat = "{\"messages\": [{\"role\": \"user\", \"content\": \"Time?\"}],"
                       " \"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"now\"}}]}";
    request = begin(chat, OPTIONS(.regex = "<tool_call>\\{\"name\":\"now\",\"arguments\":\\{\\}\\}</tool_call>",
                                  .flags = TENON_REQUEST_LOGPROBS));
    while (OK(tenon_request_pull(request, &piece)), !piece->finish) tenon_piece_free(piece);
    CHECK(piece->finish == TENON_FINISH_TOOL_CALLS && piece->tool_call_count == 1 && *piece->tool_calls->id);
    CHECK(strcmp(piece->tool_calls->name, "now") == 0 && strcmp(piece->tool_calls->arguments, "{}") == 0);
    CHECK(piece->logprob < 0 && !piece->top_logprobs);
    tenon_piece_free(piece);
    tenon_request_free(request);
}

static void mistakes_are_errors(void) {
    tenon_request *request = NULL;
    tenon_piece *piece;
#define REFUSED(options, cause)                                                                                        \
    FAILS(tenon_generator_start_text(generator, "a", 1, options, &request), INVALID_ARGUMENT, cause)
    REFUSED(OPTIONS(.regex = "a", .grammar = "start: \"a\""), "only one");
    REFUSED(OPTIONS(.json_schema = "{\"type\": 1}"), "schema");
    REFUSED(OPTIONS(.regex = "\xff"), "`regex` is not UTF-8");
    REFUSED(OPTIONS(.flags = 1 << 20), "flags");
    REFUSED(OPTIONS(.top_k = -2), "top_k");
    REFUSED(OPTIONS(.temperature = -1), "temperature");
    REFUSED(OPTIONS(.stop_string_count = 1), "`stop_strings` is null");
    REFUSED(OPTIONS(.stop_strings = (const char *[]){NULL}, .stop_string_count = 1), "null");
    FAILS(tenon_generator_start_chat(generator, "{", 1, NULL, &request), INVALID_ARGUMENT, "JSON");
    FAILS(tenon_generator_start_tokens(generator, (int32_t[]){-1}, 1, NULL, &request), INVALID_ARGUMENT, "-1");
    FAILS(tenon_generator_start_tokens(generator, (int32_t[201]){0}, 201, NULL, &request), CONTEXT_FULL, "201");
    FAILS(tenon_generator_start_text(NULL, "a", 1, NULL, &request), INVALID_ARGUMENT, "`generator`");
    FAILS(tenon_request_pull(NULL, &piece), INVALID_ARGUMENT, "`request`");
    FAILS(tenon_generator_counters(generator, &(tenon_counters){0}), INVALID_ARGUMENT, "size");
    CHECK(!request);
    tenon_request_cancel(NULL);
    tenon_piece_free(NULL);
}

static void stepping_gives_the_same_text(void) {
    answer got = {0};
    size_t spent = 0;
    tenon_request *request = begin(SKY, OPTIONS(.max_tokens = 12));
    while (!got.finish) {
        OK(tenon_generator_step(generator, 5, &spent));
        for (tenon_piece *piece; OK(tenon_request_poll(request, &piece)), piece;) add(&got, piece);
        CHECK(spent == 5 || (spent < 5 && got.finish));
    }
    CHECK(strcmp(got.text, RAYLEIGH) == 0);
    tenon_request_free(request);
}

static void *expect_rayleigh(void *request) {
    CHECK(strcmp(read_all(request).text, RAYLEIGH) == 0);
    return NULL;
}

static void *cancel(void *request) {
    tenon_request_cancel(request);
    return NULL;
}

static void threads_share_a_bounded_queue(void) {
    pthread_t threads[6];
    tenon_request *requests[6], *refused;
    tenon_piece *piece;
    for (int i = 0; i < 6; i++) requests[i] = begin(SKY, OPTIONS(.max_tokens = i ? 12 : 0));
    FAILS(tenon_generator_start_text(generator, "a", 1, NULL, &refused), BUSY, "queue");
    for (int i = 0; i < 6; i++) CHECK(!pthread_create(&threads[i], NULL, i ? expect_rayleigh : cancel, requests[i]));
    for (int i = 0; i < 6; i++) pthread_join(threads[i], NULL);
    tenon_error *error;
    while (!(error = tenon_request_pull(requests[0], &piece)) && piece) tenon_piece_free(piece);
    FAILS(error, CANCELLED, "cancelled");
    tenon_request_free(requests[0]);
}

static void count_message(void *context, uint32_t level, const char *message) {
    CHECK((level == TENON_LOG_WARNING || level == TENON_LOG_INFO) && *message && !strstr(message, "sky"));
    ((atomic_int *)context)[level]++;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    atomic_int messages[3] = {0};
    tenon_generator_options options = {.size = sizeof options,
                                       .context_tokens = 200,
                                       .memory_bytes = 64 << 20,
                                       .max_running = 4,
                                       .max_queued = 2,
                                       .log = count_message,
                                       .log_context = messages};
    model = load(argv[1], TENON_WEIGHTS_STORED, TENON_PRECISION_FAST);
    OK(tenon_generator_create(model, &options, &generator));
    CHECK(tenon_generator_context_tokens(generator) == 200);

    prompts_of_every_kind();
    tenon_counters counters = {.size = sizeof counters};
    OK(tenon_generator_counters(generator, &counters));
    CHECK(counters.finished_requests == 5 && counters.generated_tokens == 54 && counters.cache_hits == 3);
    CHECK(counters.memory_bytes > 0 && counters.memory_budget == 64 << 20 && counters.first_token_seconds > 0);
    CHECK(messages[TENON_LOG_INFO] == 11 && messages[TENON_LOG_WARNING] == 0);
    tenon_counters older = {.size = offsetof(tenon_counters, failed_requests), .failed_requests = 99};
    OK(tenon_generator_counters(generator, &older));
    CHECK(older.finished_requests == 5 && older.failed_requests == 99);

    options_cross();
    pieces_carry_log_probabilities_and_calls();
    mistakes_are_errors();
    CHECK(messages[TENON_LOG_WARNING] > 0);
    stepping_gives_the_same_text();
    threads_share_a_bounded_queue();

    // An unfinished request that nobody reads uses no processor, and outlives the other handles.
    tenon_request *request = begin(SKY, OPTIONS(.max_tokens = 12));
    OK(tenon_generator_step(generator, 3, NULL));
    tenon_generator_free(generator);
    tenon_model_free(model);
    clock_t busy = clock();
    sleep(2);
    CHECK(clock() - busy < 2 * CLOCKS_PER_SEC / 100);
    expect_rayleigh(request);
    return 0;
}
