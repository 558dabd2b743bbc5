// Chooses the largest of many scores, for a thread block of 256.
#pragma once
#include "common.cuh"

constexpr u32 THREADS = 256;

// Calls `take(place, index)` for the `wanted` best of `count`, with places that follow the order of the indices. Of
// equals, the earlier wins. The lowest score that is taken is found a byte at a time. Also a barrier.
template <class Take> DEVICE void take_best(const float* scores, u32 count, u32 wanted, Take take) {
    SHARED u32 tallies[THREADS], found_byte, found_above;
    u32 lowest = 0, known_bits = 0, ties = wanted, total;
    for (u32 shift = 24; known_bits != ~0u; shift -= 8) {
        tallies[threadIdx.x] = 0;
        sync_block();
        for (u32 index = threadIdx.x; index < count; index += THREADS) {
            const u32 bits = ordered_bits(scores[index]);
            if ((bits & known_bits) == lowest) count_up(&tallies[bits >> shift & 255]);
        }
        sync_block();
        const u32 byte = 255 - threadIdx.x, here = tallies[byte], above = block_prefix(here, total);
        if (above < ties && ties <= above + here) found_byte = byte, found_above = above;
        sync_block();
        lowest |= found_byte << shift, known_bits |= 255u << shift, ties -= found_above;
    }
    const Run run(count);
    u32 better = 0, equal = 0;
    for (u32 index = run.first; index < run.end; index++) {
        better += ordered_bits(scores[index]) > lowest, equal += ordered_bits(scores[index]) == lowest;
    }
    better = block_prefix(better, total), equal = block_prefix(equal, total);
    for (u32 index = run.first; index < run.end; index++) {
        const u32 bits = ordered_bits(scores[index]);
        if (bits > lowest || (bits == lowest && equal < ties)) take(better + least(equal, ties), index);
        better += bits > lowest, equal += bits == lowest;
    }
    sync_block();
}
