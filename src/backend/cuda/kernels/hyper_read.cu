// The way into a block between hyper-connections. A thread block takes a token. Its first warp turns the mix into
// coefficients, a line of the carry in each lane; meanwhile the others sum the streams, which needs only `pre`.
#include "common.cuh"

constexpr u32 THREADS = 256;

struct Arguments {
    Rows streams, mix, output;
    const float *scales, *base;
    u32 count, rounds;
    float epsilon;
    u32 unused;
};

DEVICE void normalize(const Arguments& a, float* carry, u32 line_stride, u32 stride) {
    sync_warp();
    if (lane_index() >= a.count) return;
    float *line = carry + lane_index() * line_stride, total = 0;
    for (u32 i = 0; i < a.count; i++) total += line[i * stride];
    for (u32 i = 0; i < a.count; i++) line[i * stride] /= total + a.epsilon;
}

DEVICE void balance(const Arguments& a, float* carry) {
    const u32 n = a.count;
    if (lane_index() < n) {
        float *row = carry + lane_index() * n, peak = minus_infinity(), total = 0;
        for (u32 i = 0; i < n; i++) peak = fmaxf(peak, row[i]);
        for (u32 i = 0; i < n; i++) row[i] = expf(row[i] - peak), total += row[i];
        for (u32 i = 0; i < n; i++) row[i] = row[i] / total + a.epsilon;
    }
    normalize(a, carry, 1, n);
    for (u32 round = 1; round < a.rounds; round++) normalize(a, carry, n, 1), normalize(a, carry, 1, n);
}

KERNEL(THREADS, 1)(const Arguments a) {
    SHARED float mix[MAX_STREAMS * (MAX_STREAMS + 2)];
    await_predecessor();
    const u32 token = blockIdx.y, n = a.count, width = a.output.width;
    for (u32 i = threadIdx.x; i < a.mix.width; i += THREADS) {
        const float x = a.mix.row(token)[i] * a.scales[least(i / n, 2u)] + a.base[i];
        mix[i] = i < n ? sigmoid(x) + a.epsilon : i < 2 * n ? 2 * sigmoid(x) : x;
    }
    sync_block();
    if (warp_index() == 0) {
        balance(a, mix + 2 * n);
        sync_warp();
        for (u32 i = lane_index(); i < a.mix.width; i += WARP) a.mix.row(token)[i] = mix[i];
        return;
    }
    for (u32 column = 8 * (threadIdx.x - WARP); column < width; column += 8 * (THREADS - WARP)) {
        Octet sum = {}, x;
        for (u32 stream = 0; stream < n; stream++) {
            load_within(a.streams.row(token) + stream * width, column, width, x);
            UNROLL for (u32 i = 0; i < 8; i++) sum[i] += mix[stream] * x[i];
        }
        store_octet<F32>(a.output.row(token) + column, sum);
    }
}
