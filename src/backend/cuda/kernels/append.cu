// Readies attention where the product before it could not: turns queries and keys, and appends keys and values to the
// cache. A warp takes a head of a token.
#include "epilogue.cuh"

struct Arguments {
    Rows qkv;
    Epilogue epilogue;
};

KERNEL(WARP, 1)(const Arguments a) {
    await_predecessor();
    const Epilogue& e = a.epilogue;
    const u32 row = blockIdx.y, head = blockIdx.x, dim = e.cache.head_dim;
    const u32 turned_pairs = head < e.cache.heads + e.cache.kv_heads ? e.turns.width / 2 : 0;
    const float* x = a.qkv.row(row) + head * dim;
    for (u32 pair = lane_index(); 2 * pair < dim; pair += WARP) {
        const u32 first = pair < turned_pairs ? pair : 2 * pair, second = first + (pair < turned_pairs ? turned_pairs : 1);
        rotate_and_append(e, row, head * dim / 2 + pair, x[first], x[second]);
    }
}
