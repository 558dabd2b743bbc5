// What the emulated driver calls in a kernel's library. It is included after the kernel's source.
#pragma GCC visibility push(default)
extern "C" {

unsigned long argument_bytes() { return sizeof(Arguments); }

void run(const unsigned* grid, unsigned threads, const void* bytes) {
    static Arguments arguments;
    fibers::require(threads <= LAUNCH_BOUND, "a block must keep to its kernel's launch bounds");
    __builtin_memcpy(&arguments, bytes, sizeof arguments);
    fibers::run_grid({grid[0], grid[1], grid[2]}, threads, [] { kernel(arguments); });
}
}
#pragma GCC visibility pop
