// Joins the two halves of a gated product.
#pragma once
#include "common.cuh"

struct Gate {
    enum Kind : u32 { NONE, SWIGLU, SITU } kind;
    // Infinite where there is none. SwiGLU clamps to them, and SiTU nears them smoothly.
    float gate_limit, up_limit;

    static DEVICE float cap(float x, float limit) { return limit == -minus_infinity() ? x : limit * tanhf(x / limit); }

    // Comparisons rather than fminf, which would hide NaN.
    DEVICE float join(float gate, float up) const {
        if (kind == SITU) return cap(gate, gate_limit) * sigmoid(gate) * cap(up, up_limit);
        gate = gate > gate_limit ? gate_limit : gate;
        return gate * sigmoid(gate) * (up > up_limit ? up_limit : up < -up_limit ? -up_limit : up);
    }
};
