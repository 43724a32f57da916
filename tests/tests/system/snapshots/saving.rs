//! What would stop a save is found at the start, and a save that fails loses nothing.

use std::{
    fs::{self, File},
    path::Path,
    process::Command,
};

use anyhow::Result;
use farkv_tests::harness::{Node, programs};
use kv_client::Transport;
use rustix::process::Signal;

use super::kv;
use crate::{Ended, MIB};

/// A node that starts after all is ended, and fails the test by its status.
const NODE: &str = r#"timeout 30 "$NODE" --listen 127.0.0.1:0 --size 4MiB --snapshot"#;

/// Runs a line of shell in an empty folder, with mounts that nothing else sees.
fn with_own_mounts(line: &str) -> Result<Ended> {
    let (folder, mut shell) = (tempfile::tempdir()?, Command::new("unshare"));
    shell.args(["--map-root-user", "--mount", "bash", "-ec", line]).current_dir(&folder);
    Ok(Ended::of(shell.env("NODE", programs::kv_server_path()).env("KV", programs::soak_path())))
}

#[test]
fn a_node_does_not_start_where_its_last_save_would_fail() -> Result<()> {
    for (setup, words) in [
        ("mkdir d; touch d/snap real; mount --bind real d/snap", "mount its folder instead"),
        ("mkdir d; touch a b; mount --bind a b; ln -s ../b d/snap", "mount its folder instead"),
        (
            "mkdir d; mount -t tmpfs -o size=1m none d; printf FarKVsnp >d/snap; fallocate -l 600K d/snap",
            "saving it again takes 600.0 KiB",
        ),
        ("mkdir d; mount -t tmpfs -o ro none d", "must exist and be writable"),
        ("true", "must exist and be writable"),
        ("mkdir d; ln -s gone/snap d/snap", "gone/snap.partial"),
        ("mkdir d; ln -s snap d/snap", "symbolic links"),
        ("mkdir -p d/snap", "it is a folder"),
        ("mkdir -p d/snap.partial", "snap.partial\": Is a directory"),
        ("mkdir d; mkfifo d/snap.partial", "is in the way"),
    ] {
        with_own_mounts(&format!("{setup}; {NODE} d/snap"))?.failed_with(words);
    }
    Ok(())
}

#[test]
fn a_node_with_too_little_room_to_save_a_full_store_warns_and_serves() -> Result<()> {
    let setup = "mkdir d; mount -t tmpfs -o size=1m none d; mkfifo ready";
    let run = format!("{NODE} d/snap >ready & read -r line <ready; kill $!; wait $!; ls d");
    let ended = with_own_mounts(&format!("{setup}; {run}"))?;
    ended.is(0, "snap\n");
    assert!(ended.errors.contains("a full store takes up to 4.0 MiB"), "{ended:?}");
    Ok(())
}

#[test]
fn a_dump_to_a_file_that_is_mounted_by_itself_is_refused_before_it_begins() -> Result<()> {
    let node = Node::start(Transport::Tcp, 4 * MIB)?;
    let dump = format!(r#"exec -a kv "$KV" --server {} dump snap"#, node.target.address);
    with_own_mounts(&format!("touch snap real; mount --bind real snap; {dump}"))?
        .failed_with("mount its folder instead");
    Ok(())
}

/// Gives a node a key, spoils its folder, and stops it. Returns what it complained of.
fn fail_to_save(
    path: &Path,
    temporary: &Path,
    spoil: impl FnOnce() -> Result<()>,
) -> Result<String> {
    let (log, mut program) = (tempfile::NamedTempFile::new()?, programs::kv_server());
    program.env("TMPDIR", temporary).stderr(log.reopen()?);
    let flags = ["--listen", "127.0.0.1:0", "--size", "4MiB", "--snapshot", path.to_str().unwrap()];
    let flags = flags.into_iter().chain(["--transport", "tcp"]).map(str::to_owned).collect();
    let mut node = Node::run(program, flags, Transport::Tcp)?;
    node.target.client()?.put("only copy", "")?;
    spoil()?;
    node.process.signal(Signal::TERM)?;
    assert_eq!(node.process.wait()?.code(), Some(2));
    Ok(fs::read_to_string(log)?)
}

fn has_the_key(path: &Path) -> Result<bool> {
    let node = Node::keeping("--snapshot", path, Transport::Tcp, 4 * MIB)?;
    Ok(node.target.client()?.contains("only copy")?)
}

#[test]
fn a_last_save_that_cannot_be_put_in_place_stays_whole_and_the_next_start_takes_it() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [path, partial] = ["snap", "snap.partial"].map(|it| folder.path().join(it));
    let complaint = fail_to_save(&path, folder.path(), || Ok(fs::create_dir(&path)?))?;
    assert!(complaint.contains(&format!("is whole in {partial:?}")), "{complaint}");
    let saved = fs::read(&partial)?;
    let start = || {
        let mut node = programs::kv_server();
        Ended::of(node.args(["--listen", "127.0.0.1:0", "--size", "4MiB", "--snapshot"]).arg(&path))
    };
    start().failed_with("snap.partial");

    // Someone has put another file there since, and must choose between the two.
    fs::remove_dir(&path)?;
    fs::write(&path, "")?;
    File::open(&partial)?.set_modified(std::time::SystemTime::UNIX_EPOCH)?;
    start().failed_with("has changed since");
    kv(&Node::start(Transport::Tcp, 4 * MIB)?.target, "dump", &path)
        .failed_with("has changed since");
    assert!(fs::read(&partial)? == saved);

    fs::remove_file(&path)?;
    assert!(has_the_key(&path)? && !partial.exists());

    // What a crash left half written stops nothing.
    fs::write(&partial, &saved[..saved.len() - 1])?;
    assert!(has_the_key(&path)? && !partial.exists());
    Ok(())
}

#[test]
fn a_last_save_whose_folder_has_gone_is_made_among_the_temporary_files() -> Result<()> {
    let (folder, temporary) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let path = folder.path().join("snap");
    let complaint = fail_to_save(&path, temporary.path(), || Ok(folder.close()?))?;
    let rescued = fs::read_dir(&temporary)?.next().expect("it has saved")?.path();
    assert!(complaint.contains(&format!("is whole in {rescued:?}")), "{complaint}");
    assert!(has_the_key(&rescued)?);
    Ok(())
}
