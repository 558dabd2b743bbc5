// Caches a key for each pool that a step finishes, and keeps the tokens of the unfinished one in the recurrent state.
//
// A warp takes pools of one span, and a lane its channels. Only a span's first warp touches the state, which may be
// updated in place: it takes the first pool, which may have begun earlier, and then the last.
#include "history.cuh"

struct Arguments {
    // An entry is a token's normed key and then its gate. Each lane reads only those values that it wrote.
    Rows key_gate, entries;
    const float *gain, *bias, *places;
    const Token* tokens;
    History history;
    u64 state_offset;
    u32 pool_tokens;
    float epsilon;
};

DEVICE void enter(const Arguments& a, u32 row, u32 place) {
    const u32 dim = a.history.width;
    const float* x = a.key_gate.row(row);
    float sum = 0, squares = 0;
    for (u32 i = lane_index(); i < dim; i += WARP) sum += x[i];
    const float mean = lanes_sum(sum) / float(dim);
    for (u32 i = lane_index(); i < dim; i += WARP) squares += (x[i] - mean) * (x[i] - mean);
    const float deviation = sqrtf(lanes_sum(squares) / float(dim) + a.epsilon);
    for (u32 i = lane_index(); i < dim; i += WARP) {
        a.entries.row(row)[i] = (x[i] - mean) / deviation * a.gain[i] + a.bias[i];
        a.entries.row(row)[dim + i] = x[dim + i] + a.places[place * dim + i];
    }
}

DEVICE void fill_pool(const Arguments& a, u32 first_row, u32 rows, u32 pool, bool is_last) {
    const Token& first = a.tokens[first_row];
    const u32 dim = a.history.width, start = pool * a.pool_tokens;
    const u32 earlier = first.position > start ? first.position - start : 0;
    const u32 filled = least(a.pool_tokens, first.position + rows - start);
    const auto row = [&](u32 place) { return first_row + start + place - first.position; };
    const auto kept_at = [&](u32 place) { return a.state_offset + place * 2 * dim; };
    const auto entry = [&](u32 place) -> const float* {
        return place < earlier ? first.state_before + kept_at(place) : a.entries.row(row(place));
    };
    for (u32 place = earlier; place < filled; place++) enter(a, row(place), place);

    for (u32 i = lane_index(); i < dim; i += WARP) {
        if (filled == a.pool_tokens) {
            // Each channel has its own softmax over the pool's tokens.
            float peak = minus_infinity(), sum = 0, total = 0;
            for (u32 place = 0; place < filled; place++) peak = fmaxf(peak, entry(place)[dim + i]);
            for (u32 place = 0; place < filled; place++) {
                const float weight = expf(entry(place)[dim + i] - peak);
                sum += weight * entry(place)[i], total += weight;
            }
            a.history.set(first.latents, a.history.start(pool) + i, sum / total);
        }
        // Free places become zeros, so that a saved state holds nothing of tokens that were rewound.
        for (u32 place = 0; is_last && place < a.pool_tokens; place++) {
            const bool is_used = place < filled % a.pool_tokens;
            float* kept = first.state_after + kept_at(place);
            kept[i] = is_used ? entry(place)[i] : 0, kept[dim + i] = is_used ? entry(place)[dim + i] : 0;
        }
    }
}

KERNEL(WARP, 1)(const Arguments a) {
    await_predecessor();
    const u32 first_row = a.tokens[blockIdx.y].first_row, rows = a.tokens[blockIdx.y].rows;
    const u32 position = a.tokens[first_row].position, last = (position + rows - 1) / a.pool_tokens;
    for (u32 pool = position / a.pool_tokens + blockIdx.x; pool < last; pool += gridDim.x) {
        fill_pool(a, first_row, rows, pool, false);
    }
    if (blockIdx.x == 0) fill_pool(a, first_row, rows, last, true);
}
