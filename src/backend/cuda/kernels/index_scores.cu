// Scores a token's finished pools, unless it may choose them all. A thread takes a pool, with all heads.
#include "index.cuh"

constexpr u32 HEADS = 8;

KERNEL(128, 4)(const Arguments a) {
    await_predecessor();
    const u32 row = a.first_row + blockIdx.y, heads = a.weights.width;
    const u32 finished = a.selection.finished(a.tokens[row].position);
    if (finished <= a.selection.most_pools) return;
    for (u32 pool = blockIdx.x * blockDim.x + threadIdx.x; pool < finished; pool += gridDim.x * blockDim.x) {
        float score = 0;
        for (u32 first = 0; first < heads; first += HEADS) {
            float products[HEADS] = {};
            a.history.score(a.tokens[row].latents, pool, a.queries.row(row), first, heads, products);
            UNROLL for (u32 head = 0; head < HEADS; head++) {
                if (first + head < heads) score += a.weights.row(row)[first + head] * fmaxf(products[head], 0.0f);
            }
        }
        a.scores.row(blockIdx.y)[pool] = score;
    }
}
