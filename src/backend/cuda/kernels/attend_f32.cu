// Attention in true f32, with an online softmax. A tile is one query. A lane scores one key of a chunk, and then sums
// its share of SLICE components over all of the chunk's values.
#include "attention.cuh"

KERNEL(WARPS * WARP, 1)(const Arguments a) {
    SHARED float shared_weights[WARPS][CHUNK];
    await_predecessor();
    QueryTile tile;
    u32 split;
    if (!a.find_work(tile, split)) return;
    const Query q = a.query(tile, 0);
    const u32 lane = lane_index(), first_dim = blockIdx.z * SLICE + lane;
    const float* query = a.components(q);
    float* weights = shared_weights[warp_index()];
    u8* cache = a.tokens[q.row].cache;

    float sums[SLICE / WARP] = {}, peak = NO_PEAK, weight = 0;
    for (u32 start = split * CHUNK; start <= q.last_slot; start += a.partials.splits * CHUNK) {
        const u32 seen = q.seen(start);
        if (!seen) continue;
        float score = minus_infinity();
        if (seen >> lane & 1) {
            const float* key = a.cache.f32_key(cache, blockIdx.y, start + lane, 0);
            score = 0;
            for (u32 dim = 0; dim < a.cache.head_dim; dim++) score += query[dim] * key[dim * CACHE_BLOCK];
            score *= a.scale;
        }
        const float new_peak = fmaxf(peak, lanes_max(score)), fade = expf(peak - new_peak);
        weights[lane] = expf(score - new_peak);
        peak = new_peak, weight = weight * fade + weights[lane];
        sync_warp();
        UNROLL for (u32 i = 0; i < SLICE / WARP; i++) sums[i] *= fade;
        for (u32 key = 0; key < CHUNK; key++) {
            if (!(seen >> key & 1)) continue;
            const float* value = a.cache.f32_value(cache, blockIdx.y, start + key, first_dim);
            UNROLL for (u32 i = 0; i < SLICE / WARP; i++) sums[i] += weights[key] * value[i * WARP];
        }
        sync_warp();
    }
    weight = lanes_sum(weight);
    UNROLL for (u32 i = 0; i < SLICE / WARP; i++) a.write(q, split, first_dim + i * WARP, sums[i], peak, weight);
}
