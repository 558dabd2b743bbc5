// How attention is shared out. A warp takes a tile of queries that share a key head, a slice of the values'
// components, and one split of the context: every `splits`-th chunk. Prefill has tiles enough to fill the card with one
// split. Decode has few, so it takes many splits and merges them, and its grid does not depend on the positions.
#pragma once
#include "cache.cuh"
#include "partials.cuh"

constexpr u32 WARPS = 4;

// Queries of one sequence, numbered by row of the step and then by head within the group.
struct QueryTile {
    u32 first, count;
};

struct Query {
    u32 row, head, last_slot;
    const u32* mask;

    // A bit for each slot that it sees, of the chunk from `start` on.
    DEVICE u32 seen(u32 start) const {
        if (start > last_slot) return 0;
        return (mask ? mask[start / CHUNK] : ~0u) & ~0u >> (CHUNK - 1 - least(last_slot - start, CHUNK - 1));
    }
};

struct Arguments {
    Rows queries;
    const Token* tokens;
    const QueryTile* tiles;
    Partials partials;
    CacheLayer cache;
    u32 tile_count;
    float scale;

    // The last tiles have the longest contexts, so they go first. Neighbouring warps read the same chunks.
    DEVICE bool find_work(QueryTile& tile, u32& split) const {
        const u32 index = blockIdx.x * WARPS + warp_index();
        tile = tiles[tile_count - 1 - index % tile_count], split = index / tile_count;
        return split < partials.used_splits(query(tile, tile.count - 1).last_slot);
    }
    DEVICE Query query(QueryTile tile, u32 index) const {
        const u32 group = cache.heads / cache.kv_heads, number = tile.first + index;
        const Token& token = tokens[number / group];
        return {number / group, blockIdx.y * group + number % group, token.last_slot, token.mask};
    }
    DEVICE const float* components(Query q) const { return queries.row(q.row) + q.head * cache.padded_dim; }
    DEVICE void write(Query q, u32 split, u32 dim, float sum, float peak, float weight) const {
        partials.write(q.row, q.head, split, dim, sum, peak, weight);
    }
};
