// A streamed answer has whole characters, no part of a stop string, and all of the rest.
//   answers SMOLLM_FOLDER
#include <locale.h>

#include "check.h"

#define OPTIONS(...) (&(tenon_request_options){.size = sizeof(tenon_request_options), __VA_ARGS__})
#define STOP_AT(text) .stop_strings = (const char *[]){text}, .stop_string_count = 1

// A chat of 36 tokens, and the first four tokens of transformers' answer.
static const char SKY[] = "[{\"role\": \"user\", \"content\": \"Why is the sky blue?\"}]", BLUE[] = "The sky is blue";
enum { SKY_TOKENS = 36, BLUE_TOKENS = 4 };

static tenon_generator *generator;

static tenon_request *begin(const tenon_request_options *options) {
    tenon_request *request;
    OK(tenon_generator_start_chat(generator, SKY, strlen(SKY), options, &request));
    return request;
}

// Frees the request. The text lasts until the next call.
static const char *answer(tenon_request *request, uint32_t finish) {
    static char text[256];
    uint32_t last = TENON_FINISH_NONE;
    text[0] = 0;
    for (tenon_piece *piece; OK(tenon_request_pull(request, &piece)), piece; tenon_piece_free(piece)) {
        CHECK(mbstowcs(NULL, piece->text, 0) != (size_t)-1 && strlen(text) + piece->text_length < sizeof text);
        strcat(text, piece->text);
        last = piece->finish;
    }
    tenon_request_free(request);
    CHECK(last == finish);
    return text;
}

static void a_stop_string_may_begin_anywhere(void) {
    enum { LENGTH = 5, PLACES = sizeof BLUE - LENGTH };
    tenon_request *requests[PLACES];
    for (int at = 0; at < PLACES; at++) {
        char stop[LENGTH + 1] = {0};
        requests[at] = begin(OPTIONS(STOP_AT(memcpy(stop, BLUE + at, LENGTH)), .max_tokens = BLUE_TOKENS));
    }
    for (size_t at = 0; at < PLACES; at++) {
        const char *text = answer(requests[at], TENON_FINISH_STOP);
        CHECK(strlen(text) == at && !strncmp(text, BLUE, at));
    }
}

static void held_back_text_comes_at_every_end(void) {
    tenon_request *passed = begin(OPTIONS(STOP_AT("ky is red"), .max_tokens = BLUE_TOKENS));
    tenon_request *cut = begin(OPTIONS(STOP_AT("s blue moon"), .max_tokens = BLUE_TOKENS));
    tenon_request *ended = begin(OPTIONS(STOP_AT("s blue moon"), .regex = BLUE));
    CHECK(!strcmp(answer(passed, TENON_FINISH_LENGTH), BLUE));
    CHECK(!strcmp(answer(cut, TENON_FINISH_LENGTH), BLUE));
    CHECK(!strcmp(answer(ended, TENON_FINISH_END), BLUE));
}

// SmolLM2 has no single token for either character.
static void characters_come_whole(void) {
    tenon_request *whole = begin(OPTIONS(.regex = "界👩")), *stopped = begin(OPTIONS(.regex = "界👩", STOP_AT("👩")));
    CHECK(!strcmp(answer(whole, TENON_FINISH_END), "界👩"));
    CHECK(!strcmp(answer(stopped, TENON_FINISH_STOP), "界"));
}

// The likeliest token, "The", starts no JSON.
static void the_grammar_comes_before_top_k(void) {
    const char *schema = "{\"enum\": [[true], [false]]}";
    const char *text = answer(begin(OPTIONS(.json_schema = schema, .temperature = 1, .top_k = 1)), TENON_FINISH_END);
    char word[6], closing[2];
    CHECK(sscanf(text, " [ %5[a-z] %1[]] %1s", word, closing, closing) == 2);
    CHECK(!strcmp(word, "true") || !strcmp(word, "false"));
}

static void a_chat_is_never_cut_to_fit(tenon_model *model) {
    tenon_generator_options options = {.size = sizeof options, .context_tokens = SKY_TOKENS - 1};
    tenon_request *request = NULL;
    OK(tenon_generator_create(model, &options, &generator));
    FAILS(tenon_generator_start_chat(generator, SKY, strlen(SKY), NULL, &request), CONTEXT_FULL, "36");
    CHECK(!request);
    tenon_generator_free(generator);

    options.context_tokens = SKY_TOKENS;
    OK(tenon_generator_create(model, &options, &generator));
    CHECK(!strcmp(answer(begin(OPTIONS(STOP_AT("The end"))), TENON_FINISH_CONTEXT), "The"));
    tenon_generator_free(generator);
}

int main(int argc, char **argv) {
    CHECK(argc == 2 && setlocale(LC_CTYPE, "C.UTF-8"));
    tenon_model *model = load(argv[1], TENON_WEIGHTS_STORED, TENON_PRECISION_FAST);
    OK(tenon_generator_create(model, NULL, &generator));
    a_stop_string_may_begin_anywhere();
    held_back_text_comes_at_every_end();
    characters_come_whole();
    the_grammar_comes_before_top_k();
    tenon_generator_free(generator);
    a_chat_is_never_cut_to_fit(model);
    tenon_model_free(model);
    return 0;
}
