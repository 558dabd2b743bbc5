// Where keys and values lie. Unless they are bytes, queries and keys keep the two components that turn together side
// by side, which leaves their product as it is.
#pragma once
#include "common.cuh"

// Tokens of a cache block, and of the chunk that a warp attends to at a time.
constexpr u32 CACHE_BLOCK = 64, CHUNK = 32;

struct CacheLayer {
    // Offsets of the first head's keys, values and scales in the first block.
    u64 keys, values, scales;
    u64 block_bytes;
    u32 head_bytes, heads, kv_heads, head_dim;
    // A multiple of 32. Queries have this width, with zeros at the end.
    u32 padded_dim;
    // 4 for f32, 2 for BF16, and 1 for signed bytes with a scale for each key and each value.
    u32 element_bytes;

    template <class T> DEVICE T* part(u8* cache, u64 offset, u32 head, u32 position) const {
        return reinterpret_cast<T*>(cache + offset + position / CACHE_BLOCK * block_bytes + u64(head) * head_bytes);
    }
    // In f32, a warp reads one component of many keys, and many components of one value.
    DEVICE float* f32_key(u8* cache, u32 head, u32 position, u32 dim) const {
        return part<float>(cache, keys, head, position) + dim * CACHE_BLOCK + position % CACHE_BLOCK;
    }
    DEVICE float* f32_value(u8* cache, u32 head, u32 position, u32 dim) const {
        return part<float>(cache, values, head, position) + position % CACHE_BLOCK * padded_dim + dim;
    }
    // Otherwise a lane's operand for the tensor cores lies in a row: 8 components of a key, or one of 8 values.
    template <class T> DEVICE T* key(u8* cache, u32 head, u32 position, u32 dim) const {
        const u32 piece = position % CACHE_BLOCK / CHUNK * (padded_dim / 32) + dim / 32;
        return part<T>(cache, keys, head, position) + (piece * CHUNK + position % CHUNK) * 32 + dim % 32;
    }
    // Values are not padded.
    template <class T> DEVICE T* value(u8* cache, u32 head, u32 position, u32 dim) const {
        const u32 line = position % CACHE_BLOCK / CHUNK * head_dim + dim;
        return part<T>(cache, values, head, position) + line * CHUNK + position % CHUNK;
    }
    DEVICE float* scale(u8* cache, u32 head, u32 position, bool of_value) const {
        return part<float>(cache, scales, head, position) + of_value * CACHE_BLOCK + position % CACHE_BLOCK;
    }
};
