//! The header is committed, so that a C program needs no cbindgen.

use std::path::Path;

#[test]
fn the_header_is_what_the_source_generates() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut generated = Vec::new();
    let path = root.join("include/opweld.h");
    builder.generate().unwrap().write(&mut generated);
    if std::env::var_os("OPWELD_BLESS").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert!(std::fs::read(path).unwrap() == generated, "opweld.h is stale; run `make header`");
}
