// Encodes activations as NUMBER. A thread block takes a token, or a slot if the product is a grouped one.
#include "grouping.cuh"
#include "inputs.cuh"

struct Arguments {
    Prologue prologue;
    Inputs inputs;
    Grouping grouping;
};

KERNEL(256, 1)(const Arguments a) {
    await_predecessor();
    const Grouping& g = a.grouping;
    const Slot slot = g.members ? g.slot(blockIdx.x) : Slot{blockIdx.x, 0, 0};
    Prologue prologue = a.prologue;
    if (g.members) {
        if (slot.member == NO_MEMBER || g.members[slot.member].kind != g.kind) return;
        prologue.factors = g.members[slot.member].factors;
    }
    encode_row<NUMBER>(prologue, g.input(prologue.input, slot), a.inputs, blockIdx.x);
}
