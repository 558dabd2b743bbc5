// The static library links, and generates, beside another Rust static library.
#include "check.h"

size_t neighbour_digits(uint32_t number);

int main(int argc, char **argv) {
    CHECK(argc == 2);
    tenon_generator *generator;
    tenon_request *request;
    tenon_piece *piece;
    tenon_model *model = load(argv[1], TENON_WEIGHTS_STORED, TENON_PRECISION_EXACT);
    OK(tenon_generator_create(model, NULL, &generator));
    OK(tenon_generator_start_tokens(generator, (int32_t[]){5, 17, 200, 17, 3, 99, 42, 8}, 8, NULL, &request));
    OK(tenon_request_pull(request, &piece));
    // The token that transformers chooses.
    CHECK(piece->token == 185 && neighbour_digits((uint32_t)piece->token) == 3);
    tenon_piece_free(piece);
    tenon_request_free(request);
    tenon_generator_free(generator);
    tenon_model_free(model);
    return 0;
}
