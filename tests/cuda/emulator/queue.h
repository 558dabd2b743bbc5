// What the emulated driver offers the emulated cuBLASLt and NCCL. Both functions return a status of the driver.
#pragma once
#include <functional>

struct Stream;

int enqueue_compute(Stream* stream, std::function<void()> work);

// The stream goes on only once `attempt` has returned true. It cannot be captured.
int enqueue_wait(Stream* stream, std::function<bool()> attempt);
