//! Finds the programs. They are built with this package, so they have its code and its features,
//! and a guest needs no compiler.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

const NODE: &str = "test-kv-server";

/// The file that is also `kv`, `ycsb` and the workers.
pub fn soak_path() -> PathBuf {
    folder().join("soak")
}

/// The file of [`kv_server()`].
pub fn kv_server_path() -> PathBuf {
    folder().join(NODE)
}

/// The script that runs a command in a guest.
pub fn guest_script() -> &'static str {
    concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/rdma-vm")
}

fn folder() -> PathBuf {
    let this = env::current_exe().expect("a program knows its own path");
    let folder = this.parent().expect("a program is in a folder");
    folder.ancestors().find(|it| !it.ends_with("deps")).unwrap_or(folder).to_owned()
}

/// Runs a line of shell, which must succeed.
pub fn shell(line: &str) -> Result<String> {
    output_of(Command::new("bash").args(["-ec", line]))
}

/// `kv-server`.
pub fn kv_server() -> Command {
    Command::new(kv_server_path())
}

/// `kv-gateway`.
pub fn kv_gateway() -> Command {
    acting_as(&folder().join("test-kv-gateway"), "kv-gateway")
}

/// `kv`, `ycsb` or `worker`.
pub fn named(name: &str) -> Command {
    acting_as(&soak_path(), name)
}

/// Likewise, from any release's `soak`.
pub(super) fn acting_as(soak: &Path, name: &str) -> Command {
    let mut command = Command::new(soak);
    command.arg0(name);
    for name in ["FARKV_SERVER", "FARKV_TOKEN", "FARKV_TOKEN_FILE", "FARKV_TLS_CA"] {
        command.env_remove(name);
    }
    command
}

/// Runs a command to its end, which must be a success, and returns what it printed.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("{command:?}"))?;
    let [out, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    ensure!(output.status.success(), "{command:?} ended with {}:\n{out}{errors}", output.status);
    Ok(out.into_owned())
}

/// Refuses a node that lacks a change which `soak` has, as `cargo run --bin soak` would leave it.
pub fn ensure_node_is_current() -> Result<()> {
    let advice = "build both of this package's programs with `cargo build -p farkv-tests`";
    let changed = |path: &Path| fs::metadata(path).and_then(|it| it.modified());
    let built = changed(&kv_server_path()).with_context(|| format!("no {NODE}; {advice}"))?;
    let newer = built..changed(&soak_path())?;
    // Cargo lists the sources there. A copy of the programs on another host has neither.
    let sources = fs::read_to_string(kv_server_path().with_extension("d")).unwrap_or_default();
    for source in sources.split_whitespace().filter(|it| it.ends_with(".rs")) {
        let is_newer = changed(source.as_ref()).is_ok_and(|time| newer.contains(&time));
        ensure!(!is_newer, "{NODE} is older than {source}; {advice}");
    }
    Ok(())
}
