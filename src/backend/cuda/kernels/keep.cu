// Moves the rows whose output is wanted to the front of a buffer. Rows only move up and a thread takes a column
// through all of them in order, so none is overwritten before it is read.
#include "common.cuh"

struct Arguments {
    Rows buffer;
    const Token* tokens;
    u32 kept, unused;
};

KERNEL(256, 1)(const Arguments a) {
    await_predecessor();
    const u32 column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= a.buffer.width) return;
    for (u32 row = 0; row < a.kept; row++) a.buffer.row(row)[column] = a.buffer.row(a.tokens[row].source_row)[column];
}
