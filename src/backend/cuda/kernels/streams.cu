// Moves between one row and several streams, which lie side by side. A thread takes a column of a token.
#include "common.cuh"

enum Kind : u32 { SPREAD, MEAN, WRITE };

struct Arguments {
    Rows single, streams, mix;
    Kind kind;
    u32 count;
};

KERNEL(256, 1)(const Arguments a) {
    await_predecessor();
    const u32 token = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x, n = a.count, width = a.single.width;
    if (column >= width) return;
    float &single = a.single.row(token)[column], *streams = a.streams.row(token) + column;
    if (a.kind == SPREAD) {
        for (u32 i = 0; i < n; i++) streams[i * width] = single;
    } else if (a.kind == MEAN) {
        float sum = 0;
        for (u32 i = 0; i < n; i++) sum += streams[i * width];
        single = sum / float(n);
    } else {
        const float *post = a.mix.row(token) + n, *carry = post + n;
        float old[MAX_STREAMS];
        UNROLL for (u32 i = 0; i < MAX_STREAMS; i++) old[i] = i < n ? streams[i * width] : 0;
        for (u32 j = 0; j < n; j++) {
            float sum = post[j] * single;
            UNROLL for (u32 i = 0; i < MAX_STREAMS; i++) sum += i < n ? carry[i * n + j] * old[i] : 0;
            streams[j * width] = sum;
        }
    }
}
