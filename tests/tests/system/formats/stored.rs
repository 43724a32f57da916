//! The regions and snapshots of each release open, whole.

use anyhow::Result;
use farkv_tests::{
    data,
    fixtures::{folders, unpack, verify},
    harness::{Node, programs},
};
use kv_client::Transport;

use crate::MIB;

over!([shm, tcp, rdma]: each_region_opens_and_takes_writes, each_snapshot_loads, a_snapshot_moves_a_store_between_formats);

fn each_region_opens_and_takes_writes(transport: Transport) -> Result<()> {
    for folder in folders()? {
        for (name, origin) in [("stopped.region.gz", "reopened"), ("killed.region.gz", "audited")] {
            let work = tempfile::tempdir_in("/dev/shm")?;
            let path = work.path().join("region");
            unpack(&folder.join(name), &path)?;
            let node = Node::keeping("--region", &path, transport, 4 * MIB)?;
            assert_eq!(node.origin()?, origin, "{folder:?}");
            let client = node.target.client()?;
            verify(&client)?;
            data::put(&client, [0; 300], data::sized(20_000))?;
            data::delete(&client, [0])?;
            assert!(client.node_stats()?.cleaned_segments > 0);
            verify(&client)?;
            node.target.check()?;
        }
    }
    Ok(())
}

fn each_snapshot_loads(transport: Transport) -> Result<()> {
    for folder in folders()? {
        let (work, node) = (tempfile::tempdir()?, Node::start(transport, 8 * MIB)?);
        let path = work.path().join("snapshot");
        unpack(&folder.join("snapshot.gz"), &path)?;
        programs::output_of(node.target.kv().arg("restore").arg(&path))?;
        verify(&node.target.client()?)?;
        let loaded = Node::keeping("--snapshot", &path, transport, 4 * MIB)?;
        verify(&loaded.target.client()?)?;
    }
    Ok(())
}

fn a_snapshot_moves_a_store_between_formats(transport: Transport) -> Result<()> {
    let work = tempfile::tempdir()?;
    let path = work.path().join("snapshot");
    unpack(&folders()?[0].join("snapshot.gz"), &path)?;
    for format in ["2", "1", "2"] {
        let flags = ["--format", format, "--snapshot", &path.to_string_lossy()];
        let mut node = Node::flagged(&flags, transport, 8 * MIB)?;
        verify(&node.target.client()?)?;
        let stats = programs::output_of(node.target.kv().arg("stats"))?;
        assert!(stats.lines().any(|it| it.split_whitespace().eq(["format", format])), "{stats}");
        node.target.check()?;
        node.process.signal(rustix::process::Signal::TERM)?;
        node.process.finish()?;
    }
    Ok(())
}
