// What the emulated driver offers the emulated cuBLASLt.
#pragma once
#include <functional>

struct Stream;

// Returns a status of the driver.
int enqueue_compute(Stream* stream, std::function<void()> work);
