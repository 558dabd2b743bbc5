// A streaming chat, a message to a line. Earlier turns are not computed again.
//   chat MODEL_FOLDER
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tenon.h>

static void check(tenon_error *error) {
    if (!error) return;
    fprintf(stderr, "error: %s\n", tenon_error_message(error));
    exit(1);
}

int main(int argc, char **argv) {
    tenon_engine *engine;
    tenon_model *model;
    tenon_generator *generator;
    tenon_conversation *chat;
    check(tenon_engine_create(NULL, &engine));
    check(tenon_model_load(engine, argc > 1 ? argv[1] : ".", NULL, &model));
    check(tenon_generator_create(model, NULL, &generator));
    check(tenon_conversation_create(&chat));
    for (char line[4096]; fgets(line, sizeof line, stdin); putchar('\n')) {
        tenon_request *request;
        check(tenon_conversation_append(chat, "user", line, strcspn(line, "\n")));
        check(tenon_generator_start_conversation(generator, chat, NULL, &request));
        for (tenon_piece *piece; check(tenon_request_pull(request, &piece)), piece; tenon_piece_free(piece)) {
            check(tenon_conversation_append(chat, "assistant", piece->text, piece->text_length));
            fputs(piece->text, stdout);
            fflush(stdout);
        }
        tenon_request_free(request);
    }
    tenon_conversation_free(chat);
    tenon_generator_free(generator);
    tenon_model_free(model);
    tenon_engine_free(engine);
}
