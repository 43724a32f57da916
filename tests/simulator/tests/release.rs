//! Cargo unifies features, so one careless dependency would put the hooks in every binary.

use std::process::Command;

/// Whether `cargo build` with these arguments compiles the hooks in.
fn has_hooks(arguments: &[&str]) -> bool {
    let output = Command::new(env!("CARGO"))
        .args(["tree", "--frozen", "--edges=normal,build", "--invert=fabric", "--depth=0"])
        .args(["--format={p} features: {f}", "--manifest-path=../../Cargo.toml"])
        .args(arguments)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    tree.split_once(" features:").unwrap().1.contains("simulation")
}

#[test]
fn no_build_has_the_hooks_unless_it_asks_for_them() {
    assert!(!has_hooks(&[]));
    assert!(has_hooks(&["--features=simulation"]));
    // Cargo would have to download this package's dependencies to say.
    for manifest in
        [include_str!("../../../python/Cargo.toml"), include_str!("../../../python/pyproject.toml")]
    {
        assert!(!manifest.contains("simulat"));
    }
}
