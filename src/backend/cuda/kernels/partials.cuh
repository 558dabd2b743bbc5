// Where attention's results go. A context is cut into chunks, and a split is every `splits`-th of them. With one
// split results are final; with more they are kept apart until they are merged.
#pragma once
#include "common.cuh"

// Below any score but finite, so that a query that has seen no key yet makes no NaN.
constexpr float NO_PEAK = -3e38f;

struct Partials {
    // Heads lie side by side.
    Rows output;
    // For each row, head and split: weighted sums of values, then the peak score and the sum of weights.
    float* data;
    u32 heads, width, splits, chunk;

    // A query that sees nothing gets zeros.
    static DEVICE float mean(float sum, float weight) { return weight == 0 ? 0 : sum * (1 / weight); }

    // Those that a token must write, even if it sees nothing in them.
    DEVICE u32 used_splits(u32 last_slot) const { return least(splits, last_slot / chunk + 1); }
    DEVICE float* of(u32 row, u32 head, u32 split) const {
        return data + ((u64(row) * heads + head) * splits + split) * (width + 2);
    }
    DEVICE float& result(u32 row, u32 head, u32 dim) const { return output.row(row)[head * width + dim]; }

    DEVICE void write(u32 row, u32 head, u32 split, u32 dim, float sum, float peak, float weight) const {
        if (head >= heads || dim >= width) return;
        if (splits == 1) {
            result(row, head, dim) = mean(sum, weight);
            return;
        }
        float* out = of(row, head, split);
        out[dim] = sum;
        if (dim == 0) out[width] = peak, out[width + 1] = weight;
    }
};
