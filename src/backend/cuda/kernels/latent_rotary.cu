// Readies latent attention. A token's first thread block norms its latent, turns the key part that all heads share,
// and appends both to the cache. Its others turn the shared parts of its queries.
#include "history.cuh"
#include "rotary.cuh"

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

KERNEL(256, 1)(const Arguments a) {
    await_predecessor();
    const u32 row = blockIdx.y, width = a.history.width, shared = width - a.rank;
    const auto turn = [&](const float* part, u32 i) {
        return turned([=](u32 at) { return part[at]; }, i, a.pairing, a.turns, row);
    };
    if (blockIdx.x > 0) {
        const u32 index = (blockIdx.x - 1) * blockDim.x + threadIdx.x, head = index / shared, i = index % shared;
        if (head >= a.heads) return;
        const float* part = a.queries.row(row) + (head + 1) * (a.queries.width / a.heads) - shared;
        a.absorbed.row(row)[head * width + a.rank + i] = turn(part, i);
        return;
    }
    const float* x = a.latent.row(row);
    const float rms = block_rms(x, a.rank, a.epsilon);
    const u64 start = a.history.start(a.tokens[row].position);
    for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
        const float value = i < a.rank ? x[i] / rms * a.gain[i] : turn(x + a.rank, i - a.rank);
        a.history.set(a.tokens[row].latents, start + i, value);
    }
}
