// Tenon and another Rust static library both work in one program.
//   neighbour MODEL_FOLDER
#include <string.h>

#include <tenon.h>

uint32_t llg_new_tokenizer(uint32_t number);

int main(int argc, char **argv) {
    tenon_engine *engine;
    tenon_model *model;
    tenon_generator *generator;
    tenon_request *request;
    tenon_piece *piece;
    tenon_request_options options = {.size = sizeof options, .regex = "7"};
    return argc != 2 || llg_new_tokenizer(41) != 42 || tenon_engine_create(NULL, &engine) ||
           tenon_model_load(engine, argv[1], NULL, &model) || tenon_generator_create(model, NULL, &generator) ||
           tenon_generator_start_text(generator, "Hi", 2, &options, &request) || tenon_request_pull(request, &piece) ||
           strcmp(piece->text, "7") != 0;
}
