// Times generation through the C ABI against what it is built on, and prints a table.
//   generation MODEL_FOLDER stored|q8|q4 ROUNDS [overhead] [crowd] [turns] [drafting]
// The two sides of each row run in turn, on the same tokens. A row gives the medians of times and of ratios.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common.h"

enum { MAX_ROUNDS = 99, MAX_ANSWER = 256, CROWD = 8, ANSWER = 96 };

#define USER(text) "[{\"role\": \"user\", \"content\": \"" text "\"}]"
#define LETTER                                                                                                         \
    "Dear Ms Okafor, thank you for your letter of 12 March about the repairs to the roof of the village hall. "        \
    "Our surveyor visited on Tuesday and found that the gutters on the north side are blocked, that about forty "      \
    "slates are cracked, and that the timber above the kitchen is damp. We propose to start work on 3 April and "      \
    "expect it to take two weeks. The hall can stay open, but the car park will be closed while the scaffolding is "   \
    "up. The total cost will be 8,400 pounds, of which half is due before we begin."

static const char *const STORY = USER("Write a long story about a lighthouse keeper who finds a map.");
static const char *const ESSAY = USER("Explain how the printing press changed life in Europe.");
static const char *const EDIT_PROSE =
    USER("Here is a letter:\\n\\n" LETTER "\\n\\nRepeat the letter word for word, but "
         "replace Tuesday with Friday.");
static const char *const EDIT_CODE =
    USER("Rename the variable total to amount in this code, and show the whole code again.\\n\\n```python\\n"
         "def invoice(items, tax_rate, discount):\\n    total = 0\\n    for item in items:\\n        if item.quantity "
         "<= 0:\\n"
         "            raise ValueError('quantity must be positive')\\n        total += item.price * item.quantity\\n"
         "    if discount is not None:\\n        total -= discount.value_for(items)\\n    tax = round(total * "
         "tax_rate, 2)\\n"
         "    return {'net': total, 'tax': tax, 'gross': total + tax}\\n```");
static const char *const EXTRACT = USER("Here is a letter:\\n\\n" LETTER "\\n\\nQuote, word for word, the sentences "
                                        "about what the surveyor found and when the work will start.");
static const char *const PEOPLE = USER("List five scientists as JSON, with name, year of birth, field and a summary.");
static const char *const SCHEMA =
    "{\"type\": \"array\", \"minItems\": 5, \"items\": {\"type\": \"object\", \"additionalProperties\": false,"
    " \"required\": [\"name\", \"born\", \"field\", \"summary\"], \"properties\": {\"name\": {\"type\": \"string\"},"
    " \"born\": {\"type\": \"integer\"}, \"field\": {\"enum\": [\"physics\", \"chemistry\", \"biology\"]},"
    " \"summary\": {\"type\": \"string\"}}}}";

static tenon_model *model;
static int rounds;

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values) {
    qsort(values, (size_t)rounds, sizeof *values, ascending);
    return values[rounds / 2];
}

static void report(const char *name, double *baseline, double *ours, const char *note) {
    double ratios[MAX_ROUNDS];
    for (int round = 0; round < rounds; round++) ratios[round] = baseline[round] / ours[round];
    printf("| %s | %.3f | %.3f | %.3fx | %s |\n", name, 1e3 * median(baseline), 1e3 * median(ours), median(ratios),
           note);
    fflush(stdout);
}

typedef struct {
    tenon_request *request;
    int32_t tokens[MAX_ANSWER];
    tenon_usage usage;
    // When the first and the last piece were in the caller's hands.
    double first, last;
} answer;

static tenon_generator *new_generator(uint32_t flags) {
    tenon_generator *generator;
    check(tenon_generator_create(
        model, &(tenon_generator_options){.size = sizeof(tenon_generator_options), .flags = flags}, &generator));
    return generator;
}

static void ask(tenon_generator *generator, const char *chat, tenon_request_options options, answer *out) {
    options.size = sizeof options;
    check(tenon_generator_start_chat(generator, chat, strlen(chat), &options, &out->request));
}

static void *read_answer(void *argument) {
    answer *out = argument;
    size_t count = 0;
    for (tenon_piece *piece; check(tenon_request_pull(out->request, &piece)), piece; tenon_piece_free(piece)) {
        if (count == 0) out->first = now();
        out->tokens[count++] = piece->token;
        if (piece->finish) out->usage = *piece->usage;
    }
    out->last = now();
    tenon_request_free(out->request);
    return NULL;
}

// Seconds a token, after the first.
static double generate(tenon_generator *generator, const char *chat, tenon_request_options options, answer *out) {
    ask(generator, chat, options, out);
    read_answer(out);
    return (out->last - out->first) / (double)(out->usage.generated_tokens - 1);
}

// The bare loop: seconds a step to decode the answers' tokens and fetch the logits, with no choice and no text.
static double replay(const char *chat, const answer *answers, size_t count) {
    size_t vocab = tenon_model_vocab_size(model), steps = answers->usage.generated_tokens - 1;
    float *logits = malloc(vocab * sizeof *logits);
    tenon_sequence *sequences[CROWD];
    tenon_tokens *prompt;
    check(tenon_tokenize_chat(model, chat, strlen(chat), &prompt));
    for (size_t i = 0; i < count; i++) {
        check(tenon_sequence_create(model, NULL, &sequences[i]));
        check(tenon_prefill(sequences[i], tenon_tokens_data(prompt), tenon_tokens_count(prompt)));
    }
    double began = now();
    for (size_t step = 0; step < steps; step++) {
        int32_t tokens[CROWD];
        for (size_t i = 0; i < count; i++) tokens[i] = answers[i].tokens[step];
        check(tenon_decode_batch(sequences, tokens, count));
        for (size_t i = 0; i < count; i++) check(tenon_sequence_logits(sequences[i], logits, vocab));
    }
    double seconds = (now() - began) / (double)steps;
    for (size_t i = 0; i < count; i++) tenon_sequence_free(sequences[i]);
    tenon_tokens_free(prompt);
    free(logits);
    return seconds;
}

static void overhead_of(const char *name, const char *chat, tenon_request_options options) {
    double bare[MAX_ROUNDS], ours[MAX_ROUNDS];
    tenon_generator *generator = new_generator(TENON_GENERATOR_NO_PREFIX_REUSE);
    options.max_tokens = ANSWER;
    options.flags |= TENON_REQUEST_NO_DRAFTING | TENON_REQUEST_IGNORE_END_TOKENS;
    for (int round = 0; round < rounds; round++) {
        answer got;
        options.seed = (uint64_t)round + 1;
        ours[round] = generate(generator, chat, options, &got);
        bare[round] = replay(chat, &got, 1);
    }
    tenon_generator_free(generator);
    report(name, bare, ours, "ms a token, against the bare loop");
}

static void overhead(void) {
    overhead_of("greedy", STORY, (tenon_request_options){.flags = TENON_REQUEST_GREEDY});
    overhead_of("temperature, top-p", STORY, (tenon_request_options){.temperature = 0.8f, .top_k = -1, .top_p = 0.9f});
    overhead_of("top-k, top-p, penalty", STORY,
                (tenon_request_options){.temperature = 0.8f, .top_k = 50, .top_p = 0.9f, .repetition_penalty = 1.1f});
    overhead_of("schema", PEOPLE, (tenon_request_options){.temperature = 0.8f, .json_schema = SCHEMA});
}

static tenon_counters counters_of(tenon_generator *generator) {
    tenon_counters counters = {.size = sizeof counters};
    check(tenon_generator_counters(generator, &counters));
    return counters;
}

// The clock starts once all prompts are read.
static void crowd(void) {
    double bare[MAX_ROUNDS], ours[MAX_ROUNDS];
    tenon_generator *generator = new_generator(TENON_GENERATOR_NO_PREFIX_REUSE);
    tenon_request_options options = {.max_tokens = ANSWER,
                                     .temperature = 0.8f,
                                     .flags = TENON_REQUEST_NO_DRAFTING | TENON_REQUEST_IGNORE_END_TOKENS};
    for (int round = 0; round < rounds; round++) {
        answer answers[CROWD];
        pthread_t threads[CROWD];
        tenon_counters before = counters_of(generator);
        for (int i = 0; i < CROWD; i++) {
            options.seed++;
            ask(generator, STORY, options, &answers[i]);
        }
        while (counters_of(generator).answered_requests < before.answered_requests + CROWD)
            check(tenon_generator_step(generator, 8 * CROWD, NULL));
        uint64_t left = CROWD * ANSWER - (counters_of(generator).generated_tokens - before.generated_tokens);
        double began = now();
        for (int i = 0; i < CROWD; i++) pthread_create(&threads[i], NULL, read_answer, &answers[i]);
        for (int i = 0; i < CROWD; i++) pthread_join(threads[i], NULL);
        ours[round] = (now() - began) * CROWD / (double)left;
        bare[round] = replay(STORY, answers, CROWD);
    }
    tenon_generator_free(generator);
    report("8 threads", bare, ours, "ms for 8 tokens, against tenon_decode_batch");
}

// Seconds until the first piece, the template and tokenizing included.
static double take_turn(tenon_generator *generator, tenon_conversation *chat, const char *question,
                        tenon_usage *usage) {
    tenon_request_options options = {.size = sizeof options, .max_tokens = 32, .flags = TENON_REQUEST_GREEDY};
    tenon_request *request;
    double began = now(), seconds = 0;
    check(tenon_conversation_append(chat, "user", question, strlen(question)));
    check(tenon_generator_start_conversation(generator, chat, &options, &request));
    for (tenon_piece *piece; check(tenon_request_pull(request, &piece)), piece; tenon_piece_free(piece)) {
        if (seconds == 0) seconds = now() - began;
        check(tenon_conversation_append(chat, "assistant", piece->text, piece->text_length));
        if (piece->finish) *usage = *piece->usage;
    }
    tenon_request_free(request);
    return seconds;
}

static void turns(void) {
    double first[MAX_ROUNDS], second[MAX_ROUNDS];
    char note[96];
    for (int round = 0; round < rounds; round++) {
        tenon_generator *generator = new_generator(0);
        tenon_conversation *chat;
        tenon_usage before, after;
        check(tenon_conversation_create(&chat));
        for (int copy = 0; copy < 17; copy++)
            check(tenon_conversation_append(chat, "user", LETTER "\n", sizeof LETTER));
        first[round] = take_turn(generator, chat, "What is wrong with the roof?", &before);
        second[round] = take_turn(generator, chat, "And what will it cost to put right?", &after);
        snprintf(note, sizeof note, "ms to the first piece; %zu tokens, then %zu of %zu cached", before.prompt_tokens,
                 after.cached_tokens, after.prompt_tokens);
        tenon_conversation_free(chat);
        tenon_generator_free(generator);
    }
    report("second turn", first, second, note);
}

static void drafting_of(const char *name, const char *chat, float temperature) {
    double plain[MAX_ROUNDS], drafted[MAX_ROUNDS];
    char note[96];
    tenon_generator *generator = new_generator(0);
    for (int round = 0; round < rounds; round++) {
        tenon_request_options options = {.max_tokens = 160, .temperature = temperature, .seed = 1};
        answer with, without;
        if (temperature == 0) options.flags = TENON_REQUEST_GREEDY;
        drafted[round] = generate(generator, chat, options, &with);
        options.flags |= TENON_REQUEST_NO_DRAFTING;
        plain[round] = generate(generator, chat, options, &without);
        if (memcmp(with.tokens, without.tokens, with.usage.generated_tokens * sizeof(int32_t)) != 0) {
            fprintf(stderr, "error: drafting changed the answer\n");
            exit(1);
        }
        snprintf(note, sizeof note, "ms a token, against no drafting; %zu tokens, %zu of %zu guesses right",
                 with.usage.generated_tokens, with.usage.accepted_tokens, with.usage.drafted_tokens);
    }
    tenon_generator_free(generator);
    report(name, plain, drafted, note);
}

static void drafting(void) {
    drafting_of("editing prose", EDIT_PROSE, 0);
    drafting_of("editing code", EDIT_CODE, 0);
    drafting_of("extraction", EXTRACT, 0);
    drafting_of("free prose, greedy", ESSAY, 0);
    drafting_of("free prose, sampled", STORY, 0.8f);
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(void);
    } parts[] = {{"overhead", overhead}, {"crowd", crowd}, {"turns", turns}, {"drafting", drafting}};
    if (argc < 4 || (rounds = atoi(argv[3])) < 1 || rounds > MAX_ROUNDS) {
        fprintf(stderr, "usage: %s MODEL stored|q8|q4 ROUNDS [overhead] [crowd] [turns] [drafting]\n", argv[0]);
        return 2;
    }
    tenon_model_options options = {.size = sizeof options};
    if (strcmp(argv[2], "q8") == 0) options.weights = TENON_WEIGHTS_Q8;
    if (strcmp(argv[2], "q4") == 0) options.weights = TENON_WEIGHTS_Q4;
    tenon_engine *engine;
    check(tenon_engine_create(NULL, &engine));
    check(tenon_model_load(engine, argv[1], &options, &model));

    puts("| Work | Baseline | Generator | Speed | |\n|---|---|---|---|---|");
    for (size_t part = 0; part < sizeof parts / sizeof *parts; part++) {
        bool is_wanted = argc == 4;
        for (int i = 4; i < argc; i++) is_wanted |= strcmp(argv[i], parts[part].name) == 0;
        if (is_wanted) parts[part].run();
    }
    tenon_model_free(model);
    tenon_engine_free(engine);
    return 0;
}
