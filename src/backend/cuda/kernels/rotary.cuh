// Turns one component of a head that lies in its own order.
#pragma once
#include "common.cuh"

enum Pairing : u32 { UNTURNED, HALVES, NEIGHBOURS };

// `x` gives the head's components. `turns` has a cosine and a sine for each frequency.
template <class Head> DEVICE float turned(Head x, u32 i, Pairing pairing, const Rows& turns, u32 row) {
    if (pairing == UNTURNED || i >= turns.width) return x(i);
    const u32 distance = pairing == HALVES ? turns.width / 2 : 1, pair = pairing == HALVES ? i % distance : i / 2;
    const float cosine = turns.row(row)[2 * pair], sine = turns.row(row)[2 * pair + 1];
    return i / distance % 2 ? x(i) * cosine + x(i - distance) * sine : x(i) * cosine - x(i + distance) * sine;
}
