// One layer's rows among a sequence's latents, in f32 or BF16. Offsets count values.
#pragma once
#include "common.cuh"

struct History {
    u64 offset, block_values;
    u32 rows_per_block, width, is_f32, unused;

    DEVICE u64 start(u32 index) const {
        return index / rows_per_block * block_values + offset + u64(index % rows_per_block) * width;
    }
    DEVICE float get(const void* latents, u64 at) const {
        return is_f32 ? static_cast<const float*>(latents)[at] : Bf16::value(static_cast<const u16*>(latents)[at]);
    }
    DEVICE void set(void* latents, u64 at, float value) const {
        if (is_f32) static_cast<float*>(latents)[at] = value;
        else static_cast<u16*>(latents)[at] = u16(pack_bf16(value, 0));
    }

    // Adds the products of a row with HEADS queries from `first` on, of `heads` that lie side by side.
    // Those past the last repeat it.
    template <u32 HEADS>
    DEVICE void score(const void* latents, u32 index, const float* queries, u32 first, u32 heads,
                      float (&scores)[HEADS]) const {
        const u64 row = start(index);
        for (u32 column = 0; column < width; column += 8) {
            Octet key, query;
            if (is_f32) load_within(static_cast<const float*>(latents) + row, column, width, key);
            else load_within<Bf16>(static_cast<const u16*>(latents) + row, column, width, key);
            UNROLL for (u32 head = 0; head < HEADS; head++) {
                load_within(queries + least(first + head, heads - 1) * width, column, width, query);
                UNROLL for (u32 i = 0; i < 8; i++) scores[head] += query[i] * key[i];
            }
        }
    }
};

// The tokens that a token sees: its chosen pools and the unfinished one. Without `pool_tokens`, all up to itself.
struct Selection {
    // The pools' numbers, ascending.
    Rows pools;
    u32 pool_tokens, most_pools;

    DEVICE u32* chosen_pools(u32 row) const { return reinterpret_cast<u32*>(pools.row(row)); }
    DEVICE u32 finished(u32 position) const { return (position + 1) / pool_tokens; }
    DEVICE u32 chosen(u32 position) const { return least(finished(position), most_pools); }
    DEVICE u32 visible(u32 position) const {
        return pool_tokens ? chosen(position) * pool_tokens + (position + 1) % pool_tokens : position + 1;
    }
    // The position of the `index`th of them.
    DEVICE u32 token(u32 row, u32 position, u32 index) const {
        if (!pool_tokens) return index;
        const u32 slot = index / pool_tokens;
        const u32 pool = slot < chosen(position) ? chosen_pools(row)[slot] : finished(position);
        return pool * pool_tokens + index % pool_tokens;
    }
};
