// The product of a matrix in FORMAT with up to TOKENS tokens in NUMBER, which reads each weight once.
//
// A thread block works through tiles, and its warps share out each tile's blocks of columns. A warp always has its
// next block of weights on the way, the first even before the previous kernel has finished.
//
// With TOKENS of 1 the whole linear operation is this kernel: each thread block encodes the token for itself, into
// FUSED_BYTES of shared memory.
#include "epilogue.cuh"
#include "sums.cuh"

constexpr u32 WARPS = 8, BLOCK_GRAINS = BLOCK / GRAIN;

struct Arguments {
    Matrix matrix;
    Prologue prologue;
    Inputs inputs;
    Epilogue epilogue;
};

DEVICE Inputs prepare_inputs(const Arguments& a) {
    if constexpr (TOKENS == 1) {
        SHARED Words elements[FUSED_BYTES / sizeof(Words)];
        SHARED float block_scales[FUSED_BYTES / BLOCK], token_scale;
        const Inputs inputs = {elements, block_scales, &token_scale, 1, a.matrix.columns};
        encode_row<NUMBER>(a.prologue, inputs, 0);
        return inputs;
    } else {
        return a.inputs;
    }
}

KERNEL(WARPS * WARP, sizeof(FORMAT) > 64 ? 1 : 2)(const Arguments a) {
    SHARED float partial[WARPS][TOKENS][TILE];
    const Matrix& m = a.matrix;
    const u32 warp = warp_index(), lane = lane_index();

    FORMAT weights[BLOCK_GRAINS] = {};
    Scales next_scales = {};
    const auto fetch = [&](u32 tile, u32 block, u32 slot) {
        const u32 grain = block * BLOCK_GRAINS + slot;
        if (tile >= m.tiles || grain >= m.grains()) return;
        weights[slot].fetch(m, tile, grain, lane);
        if (slot == 0) next_scales = FORMAT::scales(m, tile, block, lane);
    };
    UNROLL for (u32 slot = 0; slot < BLOCK_GRAINS; slot++) fetch(blockIdx.x, warp, slot);
    await_predecessor();
    const Inputs inputs = prepare_inputs(a);

    for (u32 tile = blockIdx.x; tile < m.tiles; tile += gridDim.x) {
        Sums<NUMBER, TOKENS> sums;
        for (u32 block = warp; block < m.blocks(); block += WARPS) {
            const bool is_last = block + WARPS >= m.blocks();
            const Scales scales = next_scales;
            UNROLL for (u32 slot = 0; slot < BLOCK_GRAINS; slot++) {
                const u32 grain = block * BLOCK_GRAINS + slot;
                if (grain < m.grains()) sums.add(weights[slot], scales, inputs, grain);
                fetch(is_last ? tile + gridDim.x : tile, is_last ? warp : block + WARPS, slot);
            }
            sums.end_block(scales, inputs, block);
        }
        sums.write(partial[warp]);
        sync_block();
        const u32 token = threadIdx.x / 8, pair = threadIdx.x % 8;
        if (token < inputs.tokens) {
            float y[2] = {};
            UNROLL for (u32 from = 0; from < WARPS; from++) {
                y[0] += partial[from][token][2 * pair], y[1] += partial[from][token][2 * pair + 1];
            }
            const float scale = inputs.token_scales[token];
            finish_pair(a.epilogue, token, tile * 8 + pair, y[0] * scale, y[1] * scale);
        }
        sync_block();
    }
}
