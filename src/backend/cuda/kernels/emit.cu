// Copies a buffer's rows to the sequences that want them. A thread takes a column of a token.
#include "common.cuh"

struct Arguments {
    Rows buffer;
    const Token* tokens;
};

KERNEL(256, 1)(const Arguments a) {
    await_predecessor();
    const u32 row = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column < a.buffer.width) a.tokens[row].output[column] = a.buffer.row(row)[column];
}
