// The rotary embedding's cosines and sines for each token of a step. A thread block takes a token.
#include "common.cuh"

struct Arguments {
    const float* frequencies;
    const Token* tokens;
    Rows turns;
    float magnitude;
    u32 unused;
};

KERNEL(64, 1)(const Arguments a) {
    await_predecessor();
    float* out = a.turns.row(blockIdx.y);
    for (u32 i = threadIdx.x; 2 * i < a.turns.width; i += blockDim.x) {
        // The angle is rounded to f32 as it was in training.
        const float angle = float(a.tokens[blockIdx.y].turn_position) * a.frequencies[i];
        out[2 * i] = cosf(angle) * a.magnitude, out[2 * i + 1] = sinf(angle) * a.magnitude;
    }
}
