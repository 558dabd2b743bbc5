//! Gives the shared library its soname, and keeps its exports to Tenon's own.

use std::env;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

/// The number rises only if a program built against an older header would stop working.
const SONAME: &str = "libtenon.so.0";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_VENDOR").is_ok_and(|vendor| vendor == "apple") {
        return;
    }
    // rustc exports every dependency's `no_mangle` functions too, and llguidance has a C interface.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--exclude-libs,ALL");
    // Not `rustc-cdylib-link-arg`, which Cargo also applies to the shared libraries of crates that depend on this one.
    println!("cargo::rustc-link-arg=-Wl,-soname,{SONAME}");
    link_soname();
}

/// A program asks the loader for the soname, and Cargo writes only `libtenon.so`.
fn link_soname() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    let build = out.ancestors().find(|folder| folder.ends_with("build"));
    let Some(link) = build.map(|build| build.with_file_name(SONAME)) else { return };
    if let Err(cause) = symlink("libtenon.so", &link)
        && cause.kind() != ErrorKind::AlreadyExists
    {
        println!("cargo::warning=cannot make {}, which programs need to run from there: {cause}", link.display());
    }
}
