// The products of many matrices in FORMAT, each with batches of up to TOKENS slots in NUMBER.
//
// There are tiles enough to give every warp a whole one, so warps share nothing but the inputs. A member's batches
// are neighbours in the grid, so all but the first find its weights in the cache.
#include "gate.cuh"
#include "grouping.cuh"
#include "pipeline.cuh"

struct Arguments {
    Grouping grouping;
    Prologue prologue;
    // A row for each slot. Without elements a batch is one slot, which each thread block encodes for itself.
    Inputs inputs;
    // A token's parts lie `output_step` apart. If there are `openings`, each is multiplied by the sigmoid of its own.
    Rows output, openings;
    Gate gate;
    u32 tiles, part_width, output_step;
};

DEVICE void finish(const Arguments& a, Slot slot, u32 index, float value) {
    if (index >= a.part_width) return;
    const u32 column = slot.part * a.output_step + index;
    a.output.row(slot.token)[column] = a.openings.data ? value * sigmoid(a.openings.row(slot.token)[column]) : value;
}

KERNEL(WARPS * WARP, Pipeline<FORMAT>::RESIDENT_BLOCKS)(const Arguments a) {
    const Grouping& g = a.grouping;
    const u32 blocks_per_batch = (a.tiles + WARPS - 1) / WARPS;
    const u32 tile = blockIdx.x % blocks_per_batch * WARPS + warp_index();
    // Which experts to read is known only after routing. Heads can start on their weights at once.
    if (g.batches) await_predecessor();
    const Batch batch = g.batch(blockIdx.x / blocks_per_batch);
    if (batch.slots == 0) return;
    const Slot first = g.slot(batch.first_slot);
    const Member member = g.members[first.member];
    const Matrix m = {member.data, member.scales, member.kind == g.kind ? a.tiles : 0, a.inputs.columns};
    Pipeline<FORMAT> pipeline(m, tile, 0);
    if (!g.batches) await_predecessor();
    if (member.kind != g.kind) return;

    Inputs inputs = shared_inputs<FUSED_BYTES>(m.columns);
    if (const Inputs& all = a.inputs; all.elements) {
        const u32 slot = batch.first_slot;
        inputs = {all.at<NUMBER>(slot, 0), &all.block_scale(slot, 0), all.token_scales + slot, batch.slots, m.columns};
    } else {
        Prologue prologue = a.prologue;
        prologue.factors = member.factors;
        encode_row<NUMBER>(prologue, g.input(prologue.input, first), inputs, 0);
    }
    if (tile >= m.tiles) return;

    Sums<NUMBER, TOKENS> sums;
    for (u32 block = 0; block < m.blocks(); block++) pipeline.multiply(sums, inputs, block, tile, block + 1);
    // Through shared memory, so that the epilogue's code is there once, and not for each of a lane's sums.
    SHARED Pack<float, 2> products[WARPS][TOKENS][TILE / 2];
    auto& own = products[warp_index()];
    sums.for_each_pair(batch.slots, [&](u32 slot, u32 pair, float x, float y) { own[slot][pair] = {{x, y}}; });
    sync_warp();
    for (u32 index = lane_index() / 8; index < batch.slots; index += WARP / 8) {
        const Slot slot = g.slot(batch.first_slot + index);
        const u32 pair = tile * 8 + lane_index() % 8;
        const float x = own[index][pair % 8].at[0] * inputs.token_scales[index];
        const float y = own[index][pair % 8].at[1] * inputs.token_scales[index];
        if (a.gate.kind != Gate::NONE) finish(a, slot, pair, a.gate.join(x, y));
        else finish(a, slot, 2 * pair, x), finish(a, slot, 2 * pair + 1, y);
    }
}
