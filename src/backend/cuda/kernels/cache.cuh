// Where keys and values lie. Queries and keys keep the two components that turn together side by side, which leaves
// their product as it is.
#pragma once
#include "common.cuh"

// Tokens of a cache block, and of the chunk that a warp attends to at a time.
constexpr u32 CACHE_BLOCK = 64, CHUNK = 32;

struct CacheLayer {
    // Offsets of the first head's keys and values in the first block.
    u64 keys, values;
    u64 block_bytes;
    u32 head_bytes, heads, kv_heads, head_dim;
    // A multiple of 32. Queries have this width, with zeros at the end.
    u32 padded_dim;
    u32 is_f32;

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
    // In BF16, a lane's operand for the tensor cores is 16 bytes in a row: 8 components of a key, or one of 8 values.
    DEVICE u16* bf16_key(u8* cache, u32 head, u32 position, u32 dim) const {
        return bf16_chunk(cache, keys, head, position) + (dim / 32 * CHUNK + position % CHUNK) * 32 + dim % 32;
    }
    DEVICE u16* bf16_value(u8* cache, u32 head, u32 position, u32 dim) const {
        return bf16_chunk(cache, values, head, position) + dim * CHUNK + position % CHUNK;
    }
    DEVICE u16* bf16_chunk(u8* cache, u64 offset, u32 head, u32 position) const {
        return part<u16>(cache, offset, head, position) + position % CACHE_BLOCK / CHUNK * CHUNK * padded_dim;
    }
};
