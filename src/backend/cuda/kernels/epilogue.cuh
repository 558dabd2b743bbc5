// What becomes of a product. Rows were ordered at load so that those which meet here are neighbours: a pair.
#pragma once
#include "cache.cuh"
#include "gate.cuh"

enum Finish : u32 { STORE, ADD, JOIN, ROTATE_AND_APPEND, EMIT };

struct Epilogue {
    Rows output;
    // Null, or a value for each packed row.
    const float* bias;
    // Null, or each packed row's column, where rows that were ordered for one epilogue meet another.
    const u32* columns;
    const Token* tokens;
    // For each token, a cosine and a sine for each frequency.
    Rows turns;
    CacheLayer cache;
    Gate gate;
    Finish finish;
};

// Queries go to the output, keys and values to a cache of f32 or BF16.
DEVICE void rotate_and_append(const Epilogue& e, u32 row, u32 pair, float a, float b) {
    const CacheLayer& c = e.cache;
    const u32 head_pairs = c.head_dim / 2, head = pair / head_pairs, dim = pair % head_pairs * 2;
    if (head >= c.heads + 2 * c.kv_heads) return;
    const bool is_value = head >= c.heads + c.kv_heads;
    if (!is_value && dim < e.turns.width) {
        const float cosine = e.turns.row(row)[dim], sine = e.turns.row(row)[dim + 1];
        const float turned = a * cosine - b * sine;
        b = b * cosine + a * sine, a = turned;
    }
    if (head < c.heads) return store(e.output.row(row) + head * c.padded_dim + dim, Pack<float, 2>{{a, b}});
    const u32 kv_head = (head - c.heads) % c.kv_heads, position = e.tokens[row].position;
    u8* cache = e.tokens[row].cache;
    UNROLL for (u32 i = 0; i < 2; i++) {
        const float x = i == 0 ? a : b;
        const u32 at = dim + i;
        if (c.element_bytes == 4) {
            *(is_value ? c.f32_value(cache, kv_head, position, at) : c.f32_key(cache, kv_head, position, at)) = x;
        } else {
            *(is_value ? c.value<u16>(cache, kv_head, position, at) : c.key<u16>(cache, kv_head, position, at)) =
                u16(pack_bf16(x, 0));
        }
    }
}

DEVICE void finish_pair(const Epilogue& e, u32 row, u32 pair, float a, float b) {
    if (e.bias) a += e.bias[2 * pair], b += e.bias[2 * pair + 1];
    if (e.finish == ROTATE_AND_APPEND) return rotate_and_append(e, row, pair, a, b);
    float* out = e.finish == EMIT ? e.tokens[row].output : e.output.row(row);
    if (e.finish == JOIN) {
        if (pair < e.output.width) out[pair] = e.gate.join(a, b);
        return;
    }
    UNROLL for (u32 i = 0; i < 2; i++) {
        const u32 column = e.columns ? e.columns[2 * pair + i] : 2 * pair + i;
        if (column < e.output.width) out[column] = (e.finish == ADD ? out[column] : 0) + (i == 0 ? a : b);
    }
}
