// Sums this rank's results for a token, in the order of its choices. A thread takes a column of a token.
#include "grouping.cuh"

struct Arguments {
    Rows results, output;
    const Choice* choices;
    Share share;
    u32 chosen, adds;
};

KERNEL(256, 1)(const Arguments a) {
    await_predecessor();
    const u32 token = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= a.output.width) return;
    float sum = 0;
    for (u32 part = 0; part < a.chosen; part++) {
        const Choice choice = a.choices[token * a.chosen + part];
        if (a.share.member(choice.expert) == NO_MEMBER) continue;
        sum += choice.weight * a.results.row(token)[part * a.output.width + column];
    }
    float& out = a.output.row(token)[column];
    out = a.adds ? out + sum : sum;
}
