// Encodes activations as NUMBER, a token in each thread block.
#include "inputs.cuh"

struct Arguments {
    Prologue prologue;
    Inputs inputs;
};

KERNEL(256, 1)(const Arguments a) {
    await_predecessor();
    encode_row<NUMBER>(a.prologue, a.inputs, blockIdx.x);
}
