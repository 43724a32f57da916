//! The stores in `tests/fixtures`: what they hold, and how a new format's are made.
//!
//! Released files never change, and so neither may what this module expects of them.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use kv_client::{Client, Transport};
use layouts::region::{Header, Status};
use rustix::process::Signal;

use crate::harness::{Node, PATIENCE};

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// Each key, its value, and whether it expires.
fn contents() -> BTreeMap<Vec<u8>, (Vec<u8>, bool)> {
    let value = |first: usize, bytes| (first..first + bytes).map(|it| (it % 251) as u8).collect();
    let small = (0..1500).map(|it| (format!("key:{it}").into(), (value(it, it % 70), it % 9 == 0)));
    let others = [
        (vec![0], (Vec::new(), false)),
        (vec![255; 4096], (value(1, 5000), true)),
        ("two segments and more".into(), (value(2, 150_001), false)),
        ("large, and expires".into(), (value(3, 70_000), true)),
    ];
    small.chain(others).collect()
}

/// Fails unless a store holds just what a fixture does.
pub fn verify(client: &Client) -> Result<()> {
    let expected = contents();
    for (key, (value, expires)) in &expected {
        let found = client.get(key)?.zip(client.metadata(key)?);
        let is_right =
            found.is_some_and(|it| it.0.value == *value && it.1.ttl().is_some() == *expires);
        ensure!(is_right, "{} is wrong", key.escape_ascii());
    }
    let mut keys = client.scan("").collect::<Result<Vec<_>, _>>()?;
    keys.sort();
    ensure!(keys.iter().eq(expected.keys()), "it has {} keys, not {}", keys.len(), expected.len());
    Ok(())
}

/// A folder for each release and each region format that it writes, oldest first.
pub fn folders() -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures"))?;
    let mut folders = entries.map(|it| Ok(it?.path())).collect::<Result<Vec<_>>>()?;
    folders.sort();
    ensure!(!folders.is_empty(), "there are no fixtures");
    Ok(folders)
}

/// Writes the file that a fixture holds.
pub fn unpack(fixture: &Path, to: &Path) -> Result<()> {
    let packed = File::open(fixture).with_context(|| format!("{fixture:?}"))?;
    Ok(io::copy(&mut GzDecoder::new(packed), &mut File::create_new(to)?).map(drop)?)
}

/// Has a region's file look as if its host had been booted since it was last used.
pub fn reboot(path: &Path) -> Result<()> {
    let status = Status { boot: 1, ..Header::parse(&fs::read(path)?)?.status };
    Ok(File::options().write(true).open(path)?.write_all_at(&status.encode(), Status::ADDRESS.0)?)
}

/// Writes this build's regions and snapshot, for a release that changes a format to keep
#[derive(Args, Debug)]
pub struct Fixtures {
    /// A new folder, such as tests/fixtures/0.3
    pub folder: PathBuf,
}

impl Fixtures {
    /// Runs it.
    pub fn run(&self) -> Result<()> {
        fs::create_dir(&self.folder).with_context(|| format!("cannot make {:?}", self.folder))?;
        let work = tempfile::tempdir_in("/var/tmp")?;
        let snapshot = work.path().join("snapshot");
        // Only a node's own snapshot says how its records were packed.
        let saving = ["--snapshot", &snapshot.to_string_lossy()];
        for (name, flags, signal) in
            [("stopped", saving, Signal::TERM), ("killed", ["--when-full", "evict"], Signal::KILL)]
        {
            let path = work.path().join(format!("{name}.region"));
            let flags = [["--region", &path.to_string_lossy()], flags];
            let mut node = Node::flagged(flags.as_flattened(), Transport::Tcp, 4 << 20)?;
            // It stays connected, so that the node ends with segments open.
            let client = node.target.client_with(|it| it.timeout(PATIENCE / 60))?;
            fill(&client)?;
            ensure!(client.node_stats()?.moved_bytes > 0, "cleaning has moved nothing");
            node.process.signal(signal)?;
            node.process.wait()?;
            reboot(&path)?;
        }
        for entry in fs::read_dir(work.path())? {
            let entry = entry?;
            let packed = self.folder.join(format!("{}.gz", entry.file_name().display()));
            let mut packer = GzEncoder::new(File::create_new(packed)?, Compression::best());
            io::copy(&mut File::open(entry.path())?, &mut packer)?;
            packer.finish()?;
        }
        Ok(())
    }
}

/// Leaves split pages, cleaned segments, and deleted and expired keys, as well as the contents.
fn fill(client: &Client) -> Result<()> {
    for (key, (value, expires)) in contents() {
        client.with_ttl(expires.then_some(200 * YEAR)).put(key, value)?;
        client.put("deleted", [0; 4000])?;
    }
    client.delete("deleted")?;
    verify(client)?;
    client.with_ttl(Duration::ZERO).put("expired", "")?;
    Ok(())
}
