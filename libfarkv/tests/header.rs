//! The header that is committed is the one that the source gives.

use std::{error::Error, path::Path};

#[test]
fn the_header_is_current() -> Result<(), Box<dyn Error>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml"))?;
    let bindings = cbindgen::Builder::new()
        .with_config(config)
        .with_src(root.join("src/lib.rs"))
        .generate()?;
    let was_outdated = bindings.write_to_file(root.join("include/farkv.h"));
    assert!(!was_outdated, "include/farkv.h was out of date and has been rewritten; commit it");
    Ok(())
}
