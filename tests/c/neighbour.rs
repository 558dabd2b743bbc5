//! Another Rust static library, with its own copy of the standard library, for `neighbour.c`.

#[unsafe(no_mangle)]
pub extern "C" fn neighbour_digits(number: u32) -> usize {
    std::panic::catch_unwind(|| number.to_string().len()).unwrap_or(0)
}
