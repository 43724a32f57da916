//! Gives the shared library its soname, which changes only if a released program would break.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|it| it == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libfarkv.so.0");
    }
}
