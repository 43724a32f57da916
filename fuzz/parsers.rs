//! Fuzzes the parser that `FARKV_PARSER` names, and first writes its samples to `corpus/NAME`.

#![no_main]

use std::{env, fs, path::Path, sync::LazyLock};

use farkv_tests::parsers::{ALL, Parser};

static PARSER: LazyLock<Parser> = LazyLock::new(|| {
    let (name, names) = (env::var("FARKV_PARSER").unwrap_or_default(), ALL.map(|it| it.name));
    let parser = ALL.into_iter().find(|it| it.name == name);
    parser.unwrap_or_else(|| panic!("set FARKV_PARSER to one of {names:?}"))
});

fn write_samples() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(PARSER.name);
    fs::create_dir_all(&folder).expect("the corpus can be written");
    for (number, sample) in (PARSER.samples)().iter().enumerate() {
        fs::write(folder.join(format!("sample-{number}")), sample)
            .expect("the corpus can be written");
    }
}

libfuzzer_sys::fuzz_target!(init: write_samples(), |bytes: &[u8]| {
    _ = (PARSER.feed)(bytes);
});
