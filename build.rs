//! Keeps the shared library's exports to Tenon's own.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // rustc exports every dependency's `no_mangle` functions too, and llguidance has a C interface.
    if std::env::var("CARGO_CFG_TARGET_VENDOR").is_ok_and(|vendor| vendor != "apple") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,--exclude-libs,ALL");
    }
}
