//! Another Rust static library, which unwinds and has a function that one of Tenon's dependencies has too.

#[unsafe(no_mangle)]
pub extern "C" fn llg_new_tokenizer(number: u32) -> u32 {
    let unwound = std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(number + 1)));
    unwound.err().and_then(|payload| payload.downcast().ok()).map_or(0, |number| *number)
}
