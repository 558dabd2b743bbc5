// Joins the splits of attention, always in the same order. A thread block takes a head of a token.
#include "partials.cuh"

struct Arguments {
    Partials partials;
    const Token* tokens;
};

KERNEL(128, 1)(const Arguments a) {
    await_predecessor();
    const Partials& p = a.partials;
    const u32 row = blockIdx.y, head = blockIdx.x, used = p.used_splits(a.tokens[row].last_slot);
    float peak = NO_PEAK;
    for (u32 split = lane_index(); split < used; split += WARP) peak = fmaxf(peak, p.of(row, head, split)[p.width]);
    peak = lanes_max(peak);
    for (u32 dim = threadIdx.x; dim < p.width; dim += blockDim.x) {
        float sum = 0, weight = 0;
        for (u32 split = 0; split < used; split++) {
            const float* partial = p.of(row, head, split);
            const float fade = expf(partial[p.width] - peak);
            sum += fade * partial[dim], weight += fade * partial[p.width + 1];
        }
        p.result(row, head, dim) = Partials::mean(sum, weight);
    }
}
