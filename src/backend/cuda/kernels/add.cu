// Adds rows to rows. A vector is rows with a stride of zero. A thread takes a column of a token.
#include "common.cuh"

struct Arguments {
    Rows input, output;
};

KERNEL(256, 1)(const Arguments a) {
    await_predecessor();
    const u32 row = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column < a.output.width) a.output.row(row)[column] += a.input.row(row)[column];
}
