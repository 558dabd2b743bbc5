// Chooses the pools with the best scores. A thread block takes a token.
#include "best.cuh"
#include "index.cuh"

KERNEL(THREADS, 1)(const Arguments a) {
    await_predecessor();
    const u32 row = a.first_row + blockIdx.x, most = a.selection.most_pools;
    const u32 finished = a.selection.finished(a.tokens[row].position);
    u32* pools = a.selection.chosen_pools(row);
    if (finished > most) {
        take_best(a.scores.row(blockIdx.x), finished, most, [&](u32 place, u32 pool) { pools[place] = pool; });
    } else {
        for (u32 pool = threadIdx.x; pool < finished; pool += THREADS) pools[pool] = pool;
    }
}
