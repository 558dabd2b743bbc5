// An unusual model folder answers as transformers does, and a damaged one is an error that names the file and cause.
//   folders FIXTURES
#define _GNU_SOURCE
#include <math.h>

#include "scratch.h"

enum { TOKENS = 75 };
static const char CONFIG[] = "config.json", WEIGHTS[] = "model.safetensors";
static const char SHARD[] = "model-00002-of-00002.safetensors";

static uint64_t header_size(bytes file) {
    uint64_t size;
    memcpy(&size, file.data, sizeof size);
    return size;
}

// A view into a safetensors file.
static bytes tensor(bytes file, const char *quoted_name) {
    size_t first, end;
    const char *entry = strstr(file.data + 8, quoted_name);
    CHECK(entry && sscanf(strstr(entry, "data_offsets"), "data_offsets\":[%zu,%zu", &first, &end) == 2);
    return (bytes){file.data + 8 + header_size(file) + first, end - first};
}

static bool answers_as_transformers(const char *folder) {
    int32_t tokens[TOKENS];
    float actual[MAX_VOCAB], expected[MAX_VOCAB];
    tenon_model *model = load(folder, TENON_WEIGHTS_STORED, TENON_PRECISION_EXACT);
    size_t vocab = tenon_model_vocab_size(model), row = vocab * sizeof(float);
    bytes file = read_file(folder, "expected.safetensors");
    memcpy(tokens, tensor(file, "\"tokens\"").data, sizeof tokens);
    memcpy(expected, tensor(file, "\"logits\"").data + (TOKENS - 1) * row, row);
    free(file.data);

    tenon_sequence *sequence = start(model, TOKENS);
    OK(tenon_prefill(sequence, tokens, TOKENS));
    OK(tenon_sequence_logits(sequence, actual, vocab));
    tenon_sequence_free(sequence);
    tenon_model_free(model);
    double miss = 0, size = 0;
    for (size_t i = 0; i < vocab; i++) miss += pow(actual[i] - expected[i], 2), size += pow(expected[i], 2);
    return sqrt(miss / size) < 1e-4;
}

// The error of loading the working directory, which must name `file`.
static tenon_error *refusal(const char *file) {
    tenon_engine *engine;
    tenon_model *model = NULL;
    OK(tenon_engine_create(NULL, &engine));
    tenon_error *error = tenon_model_load(engine, ".", NULL, &model);
    tenon_engine_free(engine);
    check(!model && strstr(tenon_error_message(error), file), __FILE__, __LINE__, tenon_error_message(error));
    return error;
}

static tenon_error *refusal_of_config(const char *from, const char *to, const char *file) {
    enter_copy("llama32");
    edit(CONFIG, from, to);
    return refusal(file);
}

static void no_setting_is_passed_over(void) {
    enter_copy("llama32");
    edit(CONFIG, "\"rope_theta\": 500000.0,", "");
    CHECK(!answers_as_transformers("."));
    edit(CONFIG, "\"rope_scaling\": {", "\"rope_parameters\": {\"rope_theta\": 500000.0,");
    CHECK(answers_as_transformers("."));

    enter_copy("yarn");
    edit(CONFIG, "\"rope_theta\": 5000.0,", "");
    edit(CONFIG, "\"rope_parameters\"", "\"rope_theta\": 5000.0, \"rope_scaling\"");
    CHECK(answers_as_transformers("."));

    FAILS(refusal_of_config("\"llama3\"", "\"longrope\"", CONFIG), UNSUPPORTED, "longrope");
    FAILS(refusal_of_config("\"silu\"", "\"gelu\"", CONFIG), UNSUPPORTED, "gelu");
    FAILS(refusal_of_config("{", "{\"partial_rotary_factor\": 0.5,", CONFIG), UNSUPPORTED, "partial_rotary_factor");
}

static void save_embedding_as_head_too(void) {
    bytes file = read_file(".", WEIGHTS), embedding = tensor(file, "\"model.embed_tokens.weight\"");
    size_t end = file.size - 8 - header_size(file);
    char opening[128];
    sprintf(opening, "{\"lm_head.weight\":{\"dtype\":\"BF16\",\"shape\":[101,64],\"data_offsets\":[%zu,%zu]},", end,
            end + embedding.size);
    // The new opening takes the place of the old header's brace.
    write_file(WEIGHTS, "wb", &(uint64_t){header_size(file) + strlen(opening) - 1}, 8);
    write_file(WEIGHTS, "ab", opening, strlen(opening));
    write_file(WEIGHTS, "ab", file.data + 9, file.size - 9);
    write_file(WEIGHTS, "ab", embedding.data, embedding.size);
    free(file.data);
}

static void heads_load_however_they_were_saved(void) {
    enter_copy("yarn-tuned");
    CHECK(answers_as_transformers("."));
    save_embedding_as_head_too();
    CHECK(answers_as_transformers("."));
    edit(CONFIG, "\"tie_word_embeddings\": true", "\"tie_word_embeddings\": false");
    CHECK(answers_as_transformers("."));

    // The spaces keep the header's size.
    enter_copy("yarn-tuned");
    edit(WEIGHTS, "\"model.embed_tokens.weight\"", "\"lm_head.weight\"           ");
    CHECK(answers_as_transformers("."));

    // transformers keeps a head that differs from the embedding, whatever the config says.
    enter_copy("yarn");
    edit(CONFIG, "\"tie_word_embeddings\": false", "\"tie_word_embeddings\": true");
    CHECK(answers_as_transformers("."));
}

static void a_cache_snapshot_loads_under_any_name(void) {
    const char *names[] = {CONFIG, WEIGHTS, "expected.safetensors"}, *hashes[] = {"0a", "1b", "2c"};
    const char *snapshot = "snapshots/模型 é 🦀";
    enter_copy("yarn");
    CHECK(mkdir("blobs", 0700) == 0 && mkdir("snapshots", 0700) == 0 && mkdir(snapshot, 0700) == 0);
    for (int i = 0; i < 3; i++) {
        CHECK(rename(names[i], join("blobs", hashes[i]).text) == 0);
        CHECK(symlink(join("../../blobs", hashes[i]).text, join(snapshot, names[i]).text) == 0);
    }
    CHECK(symlink(snapshot, "my model") == 0);
    CHECK(answers_as_transformers(snapshot) && answers_as_transformers("my model"));
}

static void damage_is_named(void) {
    struct stat whole;
    enter_copy("llama32");
    CHECK(stat(SHARD, &whole) == 0);
    off_t sizes[] = {whole.st_size - 1, whole.st_size / 2, 100, 0};
    for (int i = 0; i < 4; i++) {
        CHECK(truncate(SHARD, sizes[i]) == 0);
        FAILS(refusal(SHARD), INVALID_MODEL, "cut short");
    }
    write_text(SHARD, "version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 591704\n");
    FAILS(refusal(SHARD), INVALID_MODEL, "Git LFS");
    CHECK(remove(SHARD) == 0);
    FAILS(refusal(SHARD), IO, "No such file");

    FAILS(refusal_of_config("\"intermediate_size\": 256", "\"intermediate_size\": 128", CONFIG), INVALID_MODEL,
          "gate_proj.weight has shape [256, 96]");
    FAILS(refusal_of_config("\"num_hidden_layers\": 3", "\"num_hidden_layers\": 1000000000", CONFIG), INVALID_MODEL,
          "num_hidden_layers");
}

// The generator is given no choice but the token.
static bool ends_at(tenon_generator *generator, int32_t token) {
    tenon_request *request;
    tenon_piece *piece;
    tenon_logit_bias forced = {token, 1000};
    tenon_request_options options = {.size = sizeof options, .logit_bias = &forced, .logit_bias_count = 1};
    OK(tenon_generator_start_tokens(generator, (int32_t[]){5}, 1, &options, &request));
    OK(tenon_request_pull(request, &piece));
    CHECK(piece->token == token);
    bool has_ended = piece->finish == TENON_FINISH_END;
    tenon_piece_free(piece);
    tenon_request_free(request);
    return has_ended;
}

static void every_files_end_tokens_end_the_turn(void) {
    // The ids of the config and of the generation config. The tokenizer config names token 2.
    const char *spellings[][2] = {{"251", "{\"eos_token_id\": [7, 9]}"}, {"[251, 9]", "{\"eos_token_id\": 7}"}};
    for (int i = 0; i < 2; i++) {
        enter_copy("llama32");
        add_fixture("byte-fallback-tokenizer");
        edit(CONFIG, "251", spellings[i][0]);
        write_text("generation_config.json", spellings[i][1]);
        tenon_model *model = load(".", TENON_WEIGHTS_STORED, TENON_PRECISION_FAST);
        tenon_generator *generator;
        OK(tenon_generator_create(model, NULL, &generator));
        CHECK(ends_at(generator, 251) && ends_at(generator, 7) && ends_at(generator, 9) && ends_at(generator, 2));
        CHECK(!ends_at(generator, 8));
        tenon_generator_free(generator);
        tenon_model_free(model);
    }
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    open_scratch(argv[1]);
    no_setting_is_passed_over();
    heads_load_however_they_were_saved();
    a_cache_snapshot_loads_under_any_name();
    damage_is_named();
    every_files_end_tokens_end_the_turn();
    return 0;
}
