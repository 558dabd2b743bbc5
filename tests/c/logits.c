// Exact logits are within 1e-4 of transformers' at every position, and on the CPU every way of getting there has
// the same bits.
//   logits FIXTURE [cuda]
#include <math.h>

#include "check.h"

enum { TOKENS = 75, MAX_HEADER = 4096 };

static void read_tensor(const char *folder, const char *quoted_name, void *out, size_t bytes) {
    char path[4096], header[MAX_HEADER] = {0};
    snprintf(path, sizeof path, "%s/expected.safetensors", folder);
    FILE *file = fopen(path, "rb");
    uint64_t header_bytes;
    CHECK(file && fread(&header_bytes, 8, 1, file) == 1 && header_bytes < MAX_HEADER);
    CHECK(fread(header, header_bytes, 1, file) == 1 && strstr(header, quoted_name));
    size_t first, end;
    CHECK(sscanf(strstr(strstr(header, quoted_name), "data_offsets"), "data_offsets\":[%zu,%zu", &first, &end) == 2);
    CHECK(end - first == bytes && fseek(file, (long)first, SEEK_CUR) == 0 && fread(out, bytes, 1, file) == 1);
    fclose(file);
}

static double relative_error(const float *actual, const float *expected, size_t count) {
    double miss = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        miss += pow(actual[i] - expected[i], 2);
        size += pow(expected[i], 2);
    }
    return sqrt(miss / size);
}

static void run(uint32_t device, const char *folder, uint32_t weights, uint32_t precision) {
    static float expected[TOKENS * MAX_VOCAB];
    int32_t tokens[TOKENS];
    tenon_model *model = load_on(device, folder, weights, precision);
    size_t vocab = tenon_model_vocab_size(model);
    CHECK(vocab <= MAX_VOCAB);
    read_tensor(folder, "\"tokens\"", tokens, sizeof tokens);
    read_tensor(folder, "\"logits\"", expected, TOKENS * vocab * sizeof(float));

    tenon_sequence *decoded = start(model, 0), *batch[] = {start(model, 0), start(model, 0)};
    for (size_t at = 0; at < TOKENS; at++) {
        tenon_sequence *prefilled = start(model, at + 1);
        OK(tenon_prefill(prefilled, tokens, at + 1));
        OK(tenon_decode(decoded, tokens[at]));
        OK(tenon_decode_batch(batch, (int32_t[]){tokens[TOKENS - 1 - at], tokens[at]}, 2));
        CHECK(device == TENON_DEVICE_CUDA || (same_logits(prefilled, decoded) && same_logits(prefilled, batch[1])));
        tenon_sequence *ways[] = {prefilled, decoded, batch[1]};
        for (int way = 0; way < 3 && weights == TENON_WEIGHTS_STORED && precision == TENON_PRECISION_EXACT; way++) {
            float logits[MAX_VOCAB];
            OK(tenon_sequence_logits(ways[way], logits, vocab));
            CHECK(relative_error(logits, expected + at * vocab, vocab) < 1e-4);
        }
        tenon_sequence_free(prefilled);
    }
    tenon_model_free(model);
    tenon_sequence_free(decoded);
    tenon_sequence_free(batch[0]);
    tenon_sequence_free(batch[1]);
}

int main(int argc, char **argv) {
    if (argc == 3 && strcmp(argv[2], "cuda") == 0) {
        run(TENON_DEVICE_CUDA, argv[1], TENON_WEIGHTS_STORED, TENON_PRECISION_EXACT);
        return 0;
    }
    CHECK(argc == 2);
    for (uint32_t weights = TENON_WEIGHTS_STORED; weights <= TENON_WEIGHTS_Q4; weights++) {
        run(TENON_DEVICE_CPU, argv[1], weights, TENON_PRECISION_EXACT);
        run(TENON_DEVICE_CPU, argv[1], weights, TENON_PRECISION_FAST);
    }
    return 0;
}
