// Everything that is PTX or built into the compiler. The kernels are otherwise plain C++, so a host compiler that is
// given its own versions of these functions can build them too.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// Values that move in one instruction.
template <class T, int N> struct alignas(sizeof(T) * N) Pack {
    T at[N];
};
using Words = Pack<u32, 4>;

#ifdef __CUDACC_RTC__
#define DEVICE __device__ __forceinline__
#define SHARED __shared__
#define UNROLL _Pragma("unroll")
#define KERNEL(threads, resident_blocks) extern "C" __global__ __launch_bounds__(threads, resident_blocks) void kernel

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE float shuffle_xor(float value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE float fast_exp(float value) { return __expf(value); }
DEVICE int round_to_int(float value) { return __float2int_rn(value); }
// Gives the count before.
DEVICE u32 count_up(u32* count) { return atomicAdd(count, 1); }

// From sm_90 on, a kernel may start while its predecessor runs. Until this returns it may read only weights, and
// write nothing. Every thread calls it, so that a finished kernel implies that all earlier ones have finished.
DEVICE void await_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// For weights: read once, so kept out of the cache that holds the activations.
DEVICE Words load_streaming(const void* address) {
    Words w;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
                 : "l"(address));
    return w;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Into shared memory, past the registers. The words are there once this thread has awaited its copies.
DEVICE void start_copy(Words* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four matrices of 8 by 8 halves, from shared memory. Lane 8i + r names row r of matrix i. Lane 4g + t gets, of each
// matrix or of its transpose, word t of row g.
#define LOAD_MATRICES(modifier)                                                                                        \
    Words w;                                                                                                           \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];"                           \
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])                                          \
                 : "r"(shared_address(row))                                                                            \
                 : "memory");                                                                                          \
    return w

DEVICE Words load_matrices(const Words* row) { LOAD_MATRICES(""); }
DEVICE Words load_transposed_matrices(const Words* row) { LOAD_MATRICES(".trans"); }

// Two products of BF16, subnormal ones included. Before sm_90 there is only the fused form, so it adds minus zero.
DEVICE u32 multiply_bf16(u32 a, u32 b) {
    u32 pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000));
    return pair;
}

DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 pack_f16(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float widen_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// c += a * b for a warp, with 16 rows of a and 8 columns of b. Lane 4g + t holds, of a, words t and t + 4 of rows g
// and g + 8 (the row changes first); of b, the same words of column g; of c, columns 2t and 2t + 1 of those rows.
#define MMA(instruction, kind)                                                                                         \
    asm volatile("mma.sync.aligned." instruction " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"              \
                 : kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])                                                      \
                 : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))

DEVICE void mma_bf16(float (&c)[4], Words a, u32 b0, u32 b1) { MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f"); }
DEVICE void mma_f16(float (&c)[4], Words a, u32 b0, u32 b1) { MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f"); }
DEVICE void mma_s8(int (&c)[4], Words a, u32 b0, u32 b1) { MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r"); }
#endif
