// Joins the splits of attention, always in the same order. A thread block takes a head of a token.
#include "attention.cuh"

KERNEL(WARPS * WARP, 1)(const Arguments a) {
    await_predecessor();
    const Query q = {blockIdx.y, blockIdx.x, a.tokens[blockIdx.y].position};
    const u32 used = least(a.splits, q.position / CHUNK + 1), peak_at = a.cache.padded_dim;
    float peak = NO_PEAK;
    for (u32 split = lane_index(); split < used; split += WARP) peak = fmaxf(peak, a.partial(q, split)[peak_at]);
    peak = lanes_max(peak);
    for (u32 dim = threadIdx.x; dim < a.cache.head_dim; dim += blockDim.x) {
        float sum = 0, weight = 0;
        for (u32 split = 0; split < used; split++) {
            const float* partial = a.partial(q, split);
            const float fade = expf(partial[peak_at] - peak);
            sum += fade * partial[dim], weight += fade * partial[peak_at + 1];
        }
        a.result(q, dim) = sum / weight;
    }
}
