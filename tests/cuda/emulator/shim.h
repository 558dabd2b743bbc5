// Host versions of everything in the kernels' intrinsics.cuh. It is included before a kernel's source.
#pragma once
#include "fibers.h"
#include "intrinsics.cuh"
#include "numbers.h"

#define DEVICE inline
#define SHARED static
#define UNROLL
#define KERNEL(threads, resident_blocks)                                                                               \
    constexpr u32 LAUNCH_BOUND = threads;                                                                              \
    static void kernel

extern "C" float expf(float), sqrtf(float), sinf(float), cosf(float), fabsf(float), tanhf(float), log1pf(float);
DEVICE float fmaxf(float a, float b) { return a > b || b != b ? a : b; }

DEVICE void sync_block() { fibers::stop(fibers::Stop::BLOCK_BARRIER); }
DEVICE void sync_warp() { fibers::stop(fibers::Stop::WARP_BARRIER); }
DEVICE void await_predecessor() { fibers::current().has_awaited = true; }

DEVICE float shuffle_xor(float value, u32 mask) {
    const u32 lane = threadIdx.x % 32;
    return fibers::exchange<float[32]>([&](float (&lanes)[32]) { lanes[lane] = value; })[lane ^ mask];
}

DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float fast_exp(float value) { return expf(value); }
DEVICE int round_to_int(float value) { return value != value ? 0 : int(__builtin_rintf(value)); }
DEVICE u32 count_up(u32* count) { return (*count)++; }
DEVICE Words load_streaming(const void* address) { return *static_cast<const Words*>(address); }
DEVICE u32 pack_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
DEVICE u32 pack_f16(float low, float high) { return to_f16(low) | to_f16(high) << 16; }
DEVICE float widen_f16(u16 bits) { return from_f16(bits); }

DEVICE u32 multiply_bf16(u32 a, u32 b) {
    return pack_bf16(from_bf16(u16(a)) * from_bf16(u16(b)), from_bf16(u16(a >> 16)) * from_bf16(u16(b >> 16)));
}

// A copy spoils its target at once, and lands only when it is awaited.
struct Copies {
    u32 count;
    struct {
        Words *to, words;
    } pending[8];
};
static Copies copies[fibers::MAX_THREADS];

DEVICE void start_copy(Words* to, const void* from) {
    Copies& own = copies[threadIdx.x];
    own.pending[own.count++] = {to, load_streaming(from)};
    *to = {{~0u, ~0u, ~0u, ~0u}};
}
DEVICE void await_copies() {
    for (Copies& own = copies[threadIdx.x]; own.count > 0; own.count--) {
        *own.pending[own.count - 1].to = own.pending[own.count - 1].words;
    }
}

template <bool TRANSPOSED> Words gather_matrices(const Words* row) {
    using Rows = Pack<u16, 8>[32];
    const u32 lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const Rows& rows = fibers::exchange<Rows>([&](Rows& all) { all[lane] = __builtin_bit_cast(Pack<u16, 8>, *row); });
    Words w = {};
    for (u32 i = 0; i < 8; i++) {
        const u32 first = i / 2 * 8, other = 2 * t + i % 2;
        w.at[i / 2] |= u32(TRANSPOSED ? rows[first + other].at[g] : rows[first + g].at[other]) << i % 2 * 16;
    }
    return w;
}
DEVICE Words load_matrices(const Words* row) { return gather_matrices<false>(row); }
DEVICE Words load_transposed_matrices(const Words* row) { return gather_matrices<true>(row); }

// The fragments of PTX's m16n8k16 (two values in a word) and m16n8k32 (four).
template <u32 PER_WORD, class Sum, class Decode> void mma(Sum (&c)[4], Words a, u32 b0, u32 b1, Decode decode) {
    constexpr u32 DEPTH = 8 * PER_WORD;
    struct Operands {
        Sum rows[16][DEPTH], columns[8][DEPTH];
    };
    const u32 group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    const Operands& all = fibers::exchange<Operands>([&](Operands& shared) {
        for (u32 i = 0; i < PER_WORD; i++) {
            const u32 k = member * PER_WORD + i, shift = i * 32 / PER_WORD;
            shared.rows[group][k] = decode(a.at[0] >> shift);
            shared.rows[group + 8][k] = decode(a.at[1] >> shift);
            shared.rows[group][k + DEPTH / 2] = decode(a.at[2] >> shift);
            shared.rows[group + 8][k + DEPTH / 2] = decode(a.at[3] >> shift);
            shared.columns[group][k] = decode(b0 >> shift);
            shared.columns[group][k + DEPTH / 2] = decode(b1 >> shift);
        }
    });
    const Sum *upper = all.rows[group], *lower = all.rows[group + 8];
    const Sum *even = all.columns[2 * member], *odd = all.columns[2 * member + 1];
    Sum sums[4] = {};
    for (u32 k = 0; k < DEPTH; k++) {
        sums[0] += upper[k] * even[k], sums[1] += upper[k] * odd[k];
        sums[2] += lower[k] * even[k], sums[3] += lower[k] * odd[k];
    }
    for (u32 i = 0; i < 4; i++) c[i] += sums[i];
}

DEVICE void mma_bf16(float (&c)[4], Words a, u32 b0, u32 b1) {
    mma<2>(c, a, b0, b1, [](u32 bits) { return from_bf16(u16(bits)); });
}
DEVICE void mma_f16(float (&c)[4], Words a, u32 b0, u32 b1) {
    mma<2>(c, a, b0, b1, [](u32 bits) { return from_f16(u16(bits)); });
}
DEVICE void mma_s8(int (&c)[4], Words a, u32 b0, u32 b1) {
    mma<4>(c, a, b0, b1, [](u32 bits) { return int{static_cast<signed char>(bits)}; });
}
