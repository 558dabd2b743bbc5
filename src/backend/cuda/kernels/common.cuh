// Sizes, step data, number types and reductions that all kernels share.
#pragma once
#include "intrinsics.cuh"

constexpr u32 WARP = 32;
// Matrices are padded to tiles of 16 rows and grains of 64 columns. Quantised ones have a scale for each block.
constexpr u32 TILE = 16, GRAIN = 64, BLOCK = 256;

// One row of a step.
struct Token {
    u8* cache;
    u32 id, position;
    // These two belong to the row of this index among those whose output is wanted.
    float* output;
    u32 source_row, unused;
};

// A buffer of the plan. Each row is followed by zeros up to `stride`.
struct Rows {
    float* data;
    u32 width, stride;

    DEVICE float* row(u32 index) const { return data + u64(index) * stride; }
};

// Eight neighbouring columns.
using Octet = float[8];

template <class T> DEVICE T least(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T load(const void* address) { return *static_cast<const T*>(address); }
template <class T> DEVICE void store(void* address, T value) { *static_cast<T*>(address) = value; }

DEVICE u32 lane_index() { return threadIdx.x % WARP; }
DEVICE u32 warp_index() { return threadIdx.x / WARP; }

// Over each run of LANES lanes.
template <u32 LANES = WARP> DEVICE float lanes_sum(float value) {
    UNROLL for (u32 mask = 1; mask < LANES; mask *= 2) value += shuffle_xor(value, mask);
    return value;
}

template <u32 LANES = WARP> DEVICE float lanes_max(float value) {
    UNROLL for (u32 mask = 1; mask < LANES; mask *= 2) value = fmaxf(value, shuffle_xor(value, mask));
    return value;
}

// Also a barrier.
DEVICE float block_sum(float value) {
    SHARED float warps[WARP];
    value = lanes_sum(value);
    if (lane_index() == 0) warps[warp_index()] = value;
    sync_block();
    float sum = 0;
    for (u32 warp = 0; warp < blockDim.x / WARP; warp++) sum += warps[warp];
    sync_block();
    return sum;
}

// A number type turns an octet into WORDS packs of words, and back.
struct F32 {
    using Element = float;
    static constexpr u32 WORDS = 2;
    static constexpr bool OVERFLOWS = false;

    static DEVICE Words narrow(const Octet& x, u32 pack) {
        return {{as_bits(x[4 * pack]), as_bits(x[4 * pack + 1]), as_bits(x[4 * pack + 2]), as_bits(x[4 * pack + 3])}};
    }
    static DEVICE float widen(const Words* packs, u32 index) { return as_float(packs[index / 4].at[index % 4]); }
};

template <bool IEEE> struct Half {
    using Element = u16;
    static constexpr u32 WORDS = 1;
    static constexpr bool OVERFLOWS = IEEE;

    static DEVICE Words narrow(const Octet& x, u32 = 0) {
        Words w;
        UNROLL for (u32 i = 0; i < 4; i++) {
            w.at[i] = IEEE ? pack_f16(x[2 * i], x[2 * i + 1]) : pack_bf16(x[2 * i], x[2 * i + 1]);
        }
        return w;
    }
    static DEVICE float widen(const Words* packs, u32 index) {
        const u32 bits = packs->at[index / 2] >> (index % 2 * 16);
        return IEEE ? widen_f16(u16(bits)) : as_float(bits << 16);
    }
    // Both halves of an mma's rows, and a column, with eight values in each lane: 32 products for each sum.
    static DEVICE void multiply(float (&sums)[4], Words upper, Words lower, Words column) {
        UNROLL for (u32 i = 0; i < 4; i += 2) {
            const Words rows = {{upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]}};
            if (IEEE) mma_f16(sums, rows, column.at[i], column.at[i + 1]);
            else mma_bf16(sums, rows, column.at[i], column.at[i + 1]);
        }
    }
};
using Bf16 = Half<false>;
using F16 = Half<true>;

DEVICE void load_octet(const float* address, Octet& x) {
    const Words packs[2] = {load<Words>(address), load<Words>(address + 4)};
    UNROLL for (u32 i = 0; i < 8; i++) x[i] = F32::widen(packs, i);
}

template <class Number> DEVICE void store_octet(typename Number::Element* address, const Octet& x) {
    UNROLL for (u32 pack = 0; pack < Number::WORDS; pack++) store(address + 4 * pack, Number::narrow(x, pack));
}

// The Hadamard rotation of a block of `width` columns, an octet in each lane. As on the CPU, where the weights were
// rotated, it works on the largest equal pieces whose length is a power of two.
DEVICE void rotate(Octet& x, u32 width) {
    const u32 piece = width & (0 - width);
    const float normaliser = 1 / sqrtf(float(piece));
    UNROLL for (u32 i = 0; i < 8; i++) x[i] *= normaliser;
    UNROLL for (u32 distance = 1; distance < 8; distance *= 2) {
        UNROLL for (u32 i = 0; i < 8; i++) {
            if (i & distance) continue;
            const float a = x[i], b = x[i | distance];
            x[i] = a + b, x[i | distance] = a - b;
        }
    }
    for (u32 distance = 1; 8 * distance < piece; distance *= 2) {
        const float sign = lane_index() & distance ? -1.0f : 1.0f;
        UNROLL for (u32 i = 0; i < 8; i++) x[i] = shuffle_xor(x[i], distance) + sign * x[i];
    }
}
