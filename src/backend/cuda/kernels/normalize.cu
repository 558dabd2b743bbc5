// A norm on its own, which may work in place. A thread block takes a group of a token's columns.
#include "common.cuh"

struct Arguments {
    Rows input, output;
    const float* gain;
    u32 group;
    float epsilon;
};

KERNEL(256, 1)(const Arguments a) {
    await_predecessor();
    const u32 first = blockIdx.x * a.group;
    const float* x = a.input.row(blockIdx.y) + first;
    const float rms = block_rms(x, a.group, a.epsilon);
    for (u32 i = threadIdx.x; i < a.group; i += blockDim.x) {
        a.output.row(blockIdx.y)[first + i] = x[i] / rms * a.gain[first + i];
    }
}
