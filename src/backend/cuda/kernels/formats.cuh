// How weights are stored. A warp reads a grain of a tile at a time, in the shape that tensor cores take: lane 4g + t
// gets rows 2g and 2g + 1, and of each the octets at columns 8t and 32 + 8t.
#pragma once
#include "common.cuh"

struct Matrix {
    const u8* data;
    // Q8 and Q4 have [tile][block][row] as BF16, FP8 has [tile][span][row] as f32, and FP4 an f32 for each row.
    const u32* scales;
    u32 tiles, columns;

    DEVICE u32 grains() const { return columns / GRAIN; }
    DEVICE u32 blocks() const { return (columns + BLOCK - 1) / BLOCK; }
};

// Those of a lane's two rows.
struct Scales {
    float of[2];
};

DEVICE u32 octet_column(u32 grain, u32 octet, u32 lane) { return grain * GRAIN + 32 * octet + lane % 4 * 8; }

// Plain rows, which cuBLASLt can read as they are.
template <class Number> struct Stored {
    static constexpr bool ROTATED = false;
    Words packs[2][2][Number::WORDS];

    DEVICE void fetch(const Matrix& m, u32 tile, u32 grain, u32 lane) {
        const auto* elements = reinterpret_cast<const typename Number::Element*>(m.data);
        UNROLL for (u32 row = 0; row < 2; row++) {
            const auto* start = elements + u64(tile * TILE + lane / 4 * 2 + row) * m.columns;
            UNROLL for (u32 octet = 0; octet < 2; octet++) {
                UNROLL for (u32 pack = 0; pack < Number::WORDS; pack++) {
                    packs[row][octet][pack] = load_streaming(start + octet_column(grain, octet, lane) + 4 * pack);
                }
            }
        }
    }
    static DEVICE Scales scales(const Matrix&, u32, u32, u32) { return {{1, 1}}; }
    DEVICE void decode(u32 row, u32 octet, Scales, Octet& out) const {
        UNROLL for (u32 i = 0; i < 8; i++) out[i] = Number::widen(packs[row][octet], i);
    }
};

// `Codes::bytes` gives one of the two words of an octet, as signed bytes.
template <class Codes> struct Quantised : Codes {
    static constexpr bool ROTATED = true;

    static DEVICE Scales scales(const Matrix& m, u32 tile, u32 block, u32 lane) {
        const u32 pair = m.scales[(u64(tile) * m.blocks() + block) * 8 + lane / 4];
        return {{as_float(pair << 16), as_float(pair & 0xffff0000)}};
    }
    DEVICE void decode(u32 row, u32 octet, Scales scales, Octet& out) const {
        UNROLL for (u32 word = 0; word < 2; word++) {
            const u32 bytes = this->bytes(row, octet, word);
            UNROLL for (u32 byte = 0; byte < 4; byte++) {
                out[4 * word + byte] = float(static_cast<signed char>(bytes >> 8 * byte)) * scales.of[row];
            }
        }
    }
};

// A grain is [row of the pair][lane][octet][word].
struct Q8Codes {
    Words rows[2];

    DEVICE void fetch(const Matrix& m, u32 tile, u32 grain, u32 lane) {
        const u8* start = m.data + (u64(tile) * m.grains() + grain) * 1024;
        UNROLL for (u32 row = 0; row < 2; row++) rows[row] = load_streaming(start + 512 * row + 16 * lane);
    }
    DEVICE u32 bytes(u32 row, u32 octet, u32 word) const { return rows[row].at[2 * octet + word]; }
};

// A grain is [lane][row of the pair][octet] words, with the first word of bytes in the low nibbles, then a grid byte
// for each [row][half of the grain]. A weight is code * step + floor - 128.
struct Q4Codes {
    Words codes;
    u32 grids;

    DEVICE void fetch(const Matrix& m, u32 tile, u32 grain, u32 lane) {
        const u8* start = m.data + (u64(tile) * m.grains() + grain) * 544;
        codes = load_streaming(start + 16 * lane);
        grids = load<u32>(start + 512 + lane / 4 * 4);
    }
    DEVICE u32 bytes(u32 row, u32 octet, u32 word) const {
        const u32 grid = grids >> 8 * (2 * row + octet);
        const u32 step = (grid & 7) | 8, floors = (grid >> 3 & 31) * 0x04040404;
        // No byte passes 255, so the four do not disturb each other.
        return ((codes.at[2 * row + octet] >> 4 * word & 0x0f0f0f0f) * step + floors) ^ 0x80808080;
    }
};

using Q8 = Quantised<Q8Codes>;
using Q4 = Quantised<Q4Codes>;

// What the checkpoint has quantised. `Codes::pair` gives two neighbouring weights of an octet as BF16, which holds
// them exactly, and `Codes::scale` what a row of them must be multiplied by.
//
// A code's bits are stored so that a shift and a mask put them at the bottom of a BF16's exponent and the top of its
// mantissa. That is the code times a tiny power of two, and one multiplication makes it the weight.
template <class Codes> struct Coded : Codes {
    static constexpr bool ROTATED = false;

    DEVICE Words widen(u32 row, u32 octet) const {
        Words pairs;
        UNROLL for (u32 i = 0; i < 4; i++) pairs.at[i] = this->pair(row, octet, i);
        return pairs;
    }
    DEVICE void decode(u32 row, u32 octet, Scales scales, Octet& out) const {
        const Words pairs = widen(row, octet);
        UNROLL for (u32 i = 0; i < 8; i++) out[i] = Bf16::widen(&pairs, i) * this->scale(row, scales);
    }
};

DEVICE Scales load_scales(const Matrix& m, u64 index, u32 lane) {
    const auto pair = load<Pack<float, 2>>(m.scales + index * TILE + lane / 4 * 2);
    return {{pair.at[0], pair.at[1]}};
}

// A grain is [lane][row of the pair][octet] words, then a byte for each GROUP columns of a row, as
// [pair of rows][group within 32 columns][row of the pair][octet]. The byte, shifted and added to BASE, is a BF16.
template <u32 GROUP, u32 SHIFT, u32 BASE> struct Fp4Codes {
    Words codes;
    u32 multipliers;

    DEVICE void fetch(const Matrix& m, u32 tile, u32 grain, u32 lane) {
        const u8* start = m.data + (u64(tile) * m.grains() + grain) * (512 + TILE * GRAIN / GROUP);
        codes = load_streaming(start + 16 * lane);
        multipliers = load<u32>(start + 512 + lane / (GROUP / 8) * 4);
    }
    static DEVICE Scales scales(const Matrix& m, u32 tile, u32, u32 lane) { return load_scales(m, tile, lane); }
    DEVICE float scale(u32 row, Scales scales) const { return scales.of[row]; }
    DEVICE u32 pair(u32 row, u32 octet, u32 index) const {
        const u32 w = codes.at[2 * row + octet], byte = multipliers >> 8 * (2 * row + octet) & 0xff;
        const u32 tiny = index < 3 ? w << 3 * index & 0x81c081c0
                                   : (w << 1 & 0x80008000) | (w >> 5 & 0x01000100) | (w >> 4 & 0x00c000c0);
        return multiply_bf16(tiny, byte * (0x10001 << SHIFT) + BASE * 0x10001);
    }
};

// A grain lies as in Q8. Two grains, a span, share a scale.
struct Fp8Codes {
    Q8Codes codes;
    Scales span_scales;

    DEVICE void fetch(const Matrix& m, u32 tile, u32 grain, u32 lane) {
        codes.fetch(m, tile, grain, lane);
        span_scales = load_scales(m, u64(tile) * ((m.grains() + 1) / 2) + grain / 2, lane);
    }
    static DEVICE Scales scales(const Matrix&, u32, u32, u32) { return {}; }
    DEVICE float scale(u32 row, Scales) const { return span_scales.of[row]; }
    DEVICE u32 pair(u32 row, u32 octet, u32 index) const {
        constexpr u32 TWO_TO_THE_120 = 0x7b807b80;
        const u32 w = codes.bytes(row, octet, index / 2);
        const u32 tiny = index % 2 == 0 ? w & 0x87f087f0 : (w << 4 & 0x80f080f0) | (w >> 4 & 0x07000700);
        return multiply_bf16(tiny, TWO_TO_THE_120);
    }
};

using Nvfp4 = Coded<Fp4Codes<16, 4, 236 << 7>>;
using Mxfp4 = Coded<Fp4Codes<32, 7, 0>>;
using Fp8 = Coded<Fp8Codes>;
