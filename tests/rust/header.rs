//! The committed header is what cbindgen makes of the source. `TENON_WRITE_HEADER=1` rewrites it.

use std::path::Path;

#[test]
fn the_header_has_not_drifted() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let bindings =
        cbindgen::Builder::new().with_config(config).with_src(root.join("src/ffi/mod.rs")).generate().unwrap();
    let (mut generated, path) = (Vec::new(), root.join("include/tenon.h"));
    bindings.write(&mut generated);
    if std::env::var_os("TENON_WRITE_HEADER").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    let is_current = std::fs::read(&path).unwrap() == generated;
    assert!(
        is_current,
        "include/tenon.h is stale: run `TENON_WRITE_HEADER=1 cargo test --release --test rust header::`"
    );
}
