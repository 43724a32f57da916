//! Compiles `stand_in.c`, so that a guest needs no compiler.

use std::{env, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=stand_in.c");
    let library = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("stand_in.so");
    println!("cargo::rustc-env=STAND_IN={}", library.display());
    let is_linux = env::var("CARGO_CFG_TARGET_OS").is_ok_and(|it| it == "linux");
    if env::var_os("CARGO_FEATURE_RDMA").is_none() || !is_linux {
        return;
    }
    let mut compiler = Command::new("cc");
    compiler.args(["-Wall", "-Wextra", "-Werror", "-O1", "-shared", "-fPIC", "stand_in.c", "-o"]);
    compiler.arg(library).args(["-Wl,--no-as-needed", "-libverbs", "-ldl", "-lpthread"]);
    let status = compiler.status().expect("the feature `rdma` needs `cc` and libibverbs-dev");
    assert!(status.success(), "{compiler:?} failed");
}
