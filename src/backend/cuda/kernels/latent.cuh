// How absorbed latent attention is shared out. A thread block takes a tile of one token's heads and one split of its
// context. A token's tiles are neighbours in the grid, so a row that one has fetched is in the cache for the others.
#pragma once
#include "history.cuh"
#include "partials.cuh"

struct Arguments {
    // For each head, as wide as a cached row.
    Rows queries;
    const Token* tokens;
    History history;
    Selection selection;
    Partials partials;
    u32 tiles;
    float scale;
};

struct Work {
    u32 row, tile, split, position, visible;
    const void* latents;

    // The last rows have the longest contexts, so they go first.
    DEVICE Work(const Arguments& a)
        : row(gridDim.y - 1 - blockIdx.y), tile(blockIdx.x % a.tiles), split(blockIdx.x / a.tiles),
          position(a.tokens[row].position), visible(a.selection.visible(position)), latents(a.tokens[row].latents) {}
};
