// Each thread block finds the best of its share of the logits, as a key that the host compares with the others'.
#include "common.cuh"

constexpr u32 THREADS = 256;

struct Arguments {
    const float* logits;
    u64* keys;
    u32 count, unused;
};

// Larger for a larger logit, then for a lower id. NaN and infinity beat everything, with all bits set.
DEVICE u64 key_of(float logit, u32 id) {
    if ((as_bits(logit) & 0x7f800000) == 0x7f800000) return ~0ull;
    return u64(ordered_bits(logit == 0 ? 0 : logit)) << 32 | ~id;
}

KERNEL(THREADS, 1)(const Arguments a) {
    SHARED u64 keys[THREADS];
    await_predecessor();
    u64 best = 0;
    for (u32 id = blockIdx.x * THREADS + threadIdx.x; id < a.count; id += gridDim.x * THREADS) {
        const u64 key = key_of(a.logits[id], id);
        if (key > best) best = key;
    }
    for (u32 half = THREADS / 2; half > 0; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) keys[threadIdx.x] = best;
        sync_block();
        if (threadIdx.x < half && keys[threadIdx.x + half] > best) best = keys[threadIdx.x + half];
    }
    if (threadIdx.x == 0) a.keys[blockIdx.x] = best;
}
