// Readies latent attention. A token's first thread block norms its latent, turns the key part that all heads share,
// and appends both to the cache. Its others turn the shared parts of its queries.
#include "history.cuh"

enum Pairing : u32 { UNTURNED, HALVES, NEIGHBOURS };

struct Arguments {
    // Each head has its own part and then its shared one in `queries`, and is as wide as a cached row in `absorbed`.
    Rows latent, queries, absorbed, turns;
    const float* gain;
    const Token* tokens;
    History history;
    u32 rank, heads;
    float epsilon;
    Pairing pairing;
};

DEVICE float turned(const Arguments& a, u32 row, const float* x, u32 i) {
    if (a.pairing == UNTURNED || i >= a.turns.width) return x[i];
    const u32 distance = a.pairing == HALVES ? a.turns.width / 2 : 1, pair = a.pairing == HALVES ? i % distance : i / 2;
    const float cosine = a.turns.row(row)[2 * pair], sine = a.turns.row(row)[2 * pair + 1];
    return i / distance % 2 ? x[i] * cosine + x[i - distance] * sine : x[i] * cosine - x[i + distance] * sine;
}

KERNEL(256, 1)(const Arguments a) {
    await_predecessor();
    const u32 row = blockIdx.y, width = a.history.width, shared = width - a.rank;
    if (blockIdx.x > 0) {
        const u32 index = (blockIdx.x - 1) * blockDim.x + threadIdx.x, head = index / shared, i = index % shared;
        if (head >= a.heads) return;
        const float* part = a.queries.row(row) + (head + 1) * (a.queries.width / a.heads) - shared;
        a.absorbed.row(row)[head * width + a.rank + i] = turned(a, row, part, i);
        return;
    }
    const float* x = a.latent.row(row);
    const float rms = block_rms(x, a.rank, a.epsilon);
    const u64 start = a.history.start(a.tokens[row].position);
    for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
        const float value = i < a.rank ? x[i] / rms * a.gain[i] : turned(a, row, x + a.rank, i - a.rank);
        a.history.set(a.tokens[row].latents, start + i, value);
    }
}
