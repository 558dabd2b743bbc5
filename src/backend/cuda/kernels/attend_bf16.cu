// Attention on tensor cores, with an online softmax: 16 queries by 32 keys at a time. The cache holds ELEMENT: BF16, or
// bytes that are widened to it. Heads are padded to HEAD components, of which a warp sums SLICE.
//
// Lane 4g + t has queries g and g + 8. Keys enter the first product in such an order that the lane gets the scores of
// keys 8t to 8t + 7, which is what it must give to the second: weights never leave their registers.
#include "attention.cuh"

constexpr u32 PIECES = HEAD / 32;
// Wider queries would spill, so they are read again for each chunk.
constexpr bool HOLDS_QUERIES = HEAD <= 256;
constexpr bool HAS_SCALES = sizeof(ELEMENT) == 1;

DEVICE Words operand(const u16* elements) { return load<Words>(elements); }

// A byte that is put at the bottom of 2^23 needs only a subtraction to become a float.
DEVICE Words operand(const u8* elements) {
    const Bytes bytes = load<Bytes>(elements);
    Octet x;
    UNROLL for (u32 i = 0; i < 8; i++) x[i] = as_float((bytes.at[i / 4] >> i % 4 * 8 & 0xff) ^ 0x4b000080) - 8388736.0f;
    return Bf16::narrow(x);
}

DEVICE Words query_piece(const Arguments& a, Query q, u32 piece) {
    Octet x;
    load_octet(a.components(q) + 32 * piece + lane_index() % 4 * 8, x);
    return Bf16::narrow(x);
}

KERNEL(WARPS * WARP, 2)(const Arguments a) {
    await_predecessor();
    QueryTile tile;
    u32 split;
    if (!a.find_work(tile, split)) return;
    const u32 g = lane_index() / 4, t = lane_index() % 4, first_dim = blockIdx.z * SLICE;
    const Query q[2] = {a.query(tile, least(g, tile.count - 1)), a.query(tile, least(g + 8, tile.count - 1))};
    const u32 last = a.query(tile, tile.count - 1).last_slot;
    u8* cache = a.tokens[q[0].row].cache;

    Words held[HOLDS_QUERIES ? PIECES : 1][2] = {};
    if constexpr (HOLDS_QUERIES) {
        UNROLL for (u32 i = 0; i < 2 * PIECES; i++) held[i / 2][i % 2] = query_piece(a, q[i % 2], i / 2);
    }
    float sums[SLICE / 8][4] = {}, peak[2] = {NO_PEAK, NO_PEAK}, weight[2] = {};

    for (u32 start = split * CHUNK; start <= last; start += a.partials.splits * CHUNK) {
        const u32 seen[2] = {q[0].seen(start), q[1].seen(start)};
        if (q[0].mask && lanes_max(seen[0] | seen[1] ? 1.0f : 0.0f) == 0) continue;
        const ELEMENT* keys = a.cache.key<ELEMENT>(cache, blockIdx.y, start, 0) + (g / 2 * 8 + g % 2) * 32 + 8 * t;
        float scores[4][4] = {};
        const auto score = [&](u32 piece, Words upper, Words lower) {
            UNROLL for (u32 j = 0; j < 4; j++) {
                Bf16::multiply(scores[j], upper, lower, operand(keys + (piece * CHUNK + 2 * j) * 32));
            }
        };
        if constexpr (HOLDS_QUERIES) {
            UNROLL for (u32 piece = 0; piece < PIECES; piece++) score(piece, held[piece][0], held[piece][1]);
        } else {
            for (u32 piece = 0; piece < PIECES; piece++) {
                score(piece, query_piece(a, q[0], piece), query_piece(a, q[1], piece));
            }
        }

        const u32 first_key = start + 8 * t;
        Octet key_scales = {}, value_scales = {};
        if (HAS_SCALES) {
            load_octet(a.cache.scale(cache, blockIdx.y, first_key, false), key_scales);
            load_octet(a.cache.scale(cache, blockIdx.y, first_key, true), value_scales);
        }
        Words weights[2];
        UNROLL for (u32 r = 0; r < 2; r++) {
            const auto sees = [&](u32 i) { return seen[r] >> (8 * t + i) & 1; };
            Octet x;
            float new_peak = peak[r];
            UNROLL for (u32 i = 0; i < 8; i++) {
                const float scale = HAS_SCALES ? a.scale * key_scales[i] : a.scale;
                x[i] = sees(i) ? scores[i / 2][2 * r + i % 2] * scale : minus_infinity();
                new_peak = fmaxf(new_peak, x[i]);
            }
            new_peak = lanes_max<4>(new_peak);
            const float fade = fast_exp(peak[r] - new_peak);
            peak[r] = new_peak, weight[r] *= fade;
            UNROLL for (u32 i = 0; i < 8; i++) x[i] = fast_exp(x[i] - new_peak), weight[r] += x[i];
            UNROLL for (u32 n = 0; n < SLICE / 8; n++) sums[n][2 * r] *= fade, sums[n][2 * r + 1] *= fade;
            if (HAS_SCALES) {
                UNROLL for (u32 i = 0; i < 8; i++) x[i] = sees(i) ? x[i] * value_scales[i] : 0;
            }
            weights[r] = Bf16::narrow(x);
        }

        // Past the end lies whatever a failed step left, and zero times NaN is not zero.
        Words valid;
        UNROLL for (u32 j = 0; j < 4; j++) {
            valid.at[j] = first_key + 2 * j < last ? ~0u : first_key + 2 * j == last ? 0xffff : 0;
        }
        const ELEMENT* values = a.cache.value<ELEMENT>(cache, blockIdx.y, first_key, 0);
        UNROLL for (u32 n = 0; n < SLICE / 8; n++) {
            Words v = operand(values + least(first_dim + 8 * n + g, a.cache.head_dim - 1) * CHUNK);
            UNROLL for (u32 j = 0; j < 4; j++) v.at[j] &= valid.at[j];
            Bf16::multiply(sums[n], weights[0], weights[1], v);
        }
    }

    UNROLL for (u32 r = 0; r < 2; r++) {
        const float total = lanes_sum<4>(weight[r]);
        UNROLL for (u32 i = 0; i < SLICE / 4; i++) {
            const u32 dim = first_dim + i / 2 * 8 + 2 * t + i % 2;
            if (g + 8 * r < tile.count) a.write(q[r], split, dim, sums[i / 2][2 * r + i % 2], peak[r], total);
        }
    }
}
