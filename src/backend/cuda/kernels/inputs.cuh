// Turns a row of activations into what a product multiplies.
#pragma once
#include "formats.cuh"

// Activations as signed bytes, with a scale for each block.
struct I8 {
    using Element = u8;
    static constexpr bool OVERFLOWS = false;
};

struct Prologue {
    Rows input;
    // The norm's gain and the matrix's column factors in one, padded to whole grains.
    const float* factors;
    // Negative if there is no norm.
    float epsilon;
    u32 is_rotated;
};

// Encoded rows of `columns` elements. A product is multiplied by its token's scale at the end.
struct Inputs {
    void* elements;
    float* block_scales;
    float* token_scales;
    u32 tokens, columns;

    template <class Number> DEVICE typename Number::Element* at(u32 token, u32 column) const {
        return static_cast<typename Number::Element*>(elements) + u64(token) * columns + column;
    }
    DEVICE float& block_scale(u32 token, u32 block) const {
        return block_scales[token * ((columns + BLOCK - 1) / BLOCK) + block];
    }
};

// Called by whole warps: lanes past the end of the row have zeros.
template <class Number> DEVICE void encode_octet(const Octet& x, const Inputs& out, u32 token, u32 column) {
    if (column < out.columns) store_octet<Number>(out.at<Number>(token, column), x);
}

template <> DEVICE void encode_octet<I8>(const Octet& x, const Inputs& out, u32 token, u32 column) {
    Bytes bytes;
    const float scale = round_to_bytes(x, bytes);
    if (column < out.columns) store(out.at<I8>(token, column), bytes);
    if (lane_index() == 0) out.block_scale(token, column / BLOCK) = scale;
}

// What to divide a row by, so that half precision holds its length and therefore each of its values.
DEVICE float headroom(const Prologue& p, const float* row) {
    float squares = 0;
    for (u32 column = threadIdx.x; column < p.input.width; column += blockDim.x) {
        const float x = row[column] * p.factors[column];
        squares += x * x;
    }
    return fmaxf(sqrtf(block_sum(squares)), 1e-20f) / 32768;
}

// Called by a whole thread block, which may read the result as soon as this returns. The norm's divisor goes into the
// token's scale, so one pass over the row is enough.
template <class Number> DEVICE void encode_row(const Prologue& p, const float* row, const Inputs& out, u32 token) {
    const float divisor = Number::OVERFLOWS ? headroom(p, row) : 1, inverse = 1 / divisor;
    float squares = 0;
    for (u32 start = warp_index() * BLOCK; start < out.columns; start += blockDim.x / WARP * BLOCK) {
        const u32 column = start + 8 * lane_index();
        Octet x = {}, factors = {};
        if (column < out.columns) load_within(row, column, p.input.width, x), load_octet(p.factors + column, factors);
        UNROLL for (u32 i = 0; i < 8; i++) squares += x[i] * x[i], x[i] *= factors[i] * inverse;
        if (p.is_rotated) rotate(x, least(BLOCK, out.columns - start));
        encode_octet<Number>(x, out, token, column);
    }
    const float rms = p.epsilon < 0 ? 1 : sqrtf(block_sum(squares) / float(p.input.width) + p.epsilon);
    if (threadIdx.x == 0) out.token_scales[token] = divisor / rms;
    sync_block();
}

// Room in shared memory for a single token, so that a thread block can encode it for itself.
template <u32 BYTES> DEVICE Inputs shared_inputs(u32 columns) {
    SHARED Words elements[BYTES / sizeof(Words)];
    SHARED float block_scales[BYTES / BLOCK], token_scale;
    return {elements, block_scales, &token_scale, 1, columns};
}
