// Streams a model's answer to a chat, optionally as JSON that fits a schema.
//   answer MODEL_FOLDER '[{"role": "user", "content": "Why is the sky blue?"}]' [SCHEMA]
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tenon.h>

static void check(tenon_error *error) {
    if (error) {
        fprintf(stderr, "error: %s\n", tenon_error_message(error));
        tenon_error_free(error);
        exit(1);
    }
}

int main(int argc, char **argv) {
    if (argc != 3 && argc != 4) {
        fprintf(stderr, "usage: %s MODEL_FOLDER MESSAGES_JSON [SCHEMA_JSON]\n", argv[0]);
        return 2;
    }
    tenon_engine *engine;
    tenon_model *model;
    tenon_generator *generator;
    tenon_request *request;
    tenon_request_options options = {.size = sizeof options, .max_tokens = 256, .json_schema = argv[3]};
    check(tenon_engine_create(NULL, &engine));
    check(tenon_model_load(engine, argv[1], NULL, &model));
    check(tenon_generator_create(model, NULL, &generator));
    check(tenon_generator_start_chat(generator, argv[2], strlen(argv[2]), &options, &request));

    for (tenon_piece *piece; check(tenon_request_pull(request, &piece)), piece; tenon_piece_free(piece)) {
        fwrite(piece->text, 1, piece->text_length, stdout);
        for (size_t i = 0; i < piece->tool_call_count; i++)
            printf("\n%s(%s)", piece->tool_calls[i].name, piece->tool_calls[i].arguments);
        if (piece->finish) putchar('\n');
        fflush(stdout);
        if (piece->finish == TENON_FINISH_LENGTH)
            fprintf(stderr, "cut at %zu tokens\n", piece->usage->generated_tokens);
    }

    tenon_request_free(request);
    tenon_generator_free(generator);
    tenon_model_free(model);
    tenon_engine_free(engine);
    return 0;
}
