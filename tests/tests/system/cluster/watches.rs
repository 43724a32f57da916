//! What nodes rely on of etcd's watch through its gateway, and their choice among the endpoints.

use std::{fs, net::Ipv4Addr, time::Duration};

use anyhow::Result;
use farkv_tests::harness::{Cluster, Etcd, PATIENCE, eventually, programs::output_of};
use kv_client::Transport;
use membership::{NodeId, Registration, Watch};

use super::registry;

fn await_quiet(watch: &Watch) -> Result<()> {
    eventually("the watch is quiet", || Ok(!watch.take_change()))
}

mod outside {
    use super::*;

    #[test]
    fn a_watch_tells_of_changes_and_ends_when_its_member_loses_the_leader() -> Result<()> {
        let quick = ["--heartbeat-interval", "30", "--election-timeout", "300"];
        let mut etcd = Etcd::with(Ipv4Addr::LOCALHOST.into(), 2, &quick, &[])?;

        // All are given the same list of endpoints.
        let reads = |member| Etcd::requests(etcd.endpoint(member), Some("Range"));
        let before = [reads(0)?, reads(1)?];
        for _ in 0..40 {
            registry(&etcd.endpoints)?.registrations()?;
        }
        assert!(reads(0)? > before[0] && reads(1)? > before[1]);

        let mut registry = registry(etcd.endpoint(0))?;
        let watch = registry.watch(|| ());
        await_quiet(&watch)?;
        registry.create(1)?;
        eventually("it tells of the map", || Ok(watch.take_change()))?;
        let lease = registry.grant(Duration::from_secs(1))?;
        let address = "a:1".to_owned();
        let node = Registration { id: NodeId(1), address, bytes: 1, evicts: false, progress: None };
        registry.register(&node, lease)?;
        // As a node does, it reads only when the watch says so.
        eventually("it tells of the lease's end", || {
            Ok(watch.take_change() && registry.registrations()?.is_empty())
        })?;
        await_quiet(&watch)?;

        let watch = registry.watch(|| ());
        await_quiet(&watch)?;
        let began = std::time::Instant::now();
        etcd.members[1].kill()?;
        eventually("it ends", || Ok(watch.has_ended()))?;
        assert!(began.elapsed() < Duration::from_secs(14), "it ended only with its life");
        assert!(watch.take_change() && watch.refusal().is_none());
        Ok(())
    }

    #[test]
    fn nodes_that_may_not_watch_poll_and_say_so() -> Result<()> {
        let etcd = Etcd::with(Ipv4Addr::LOCALHOST.into(), 1, &["--bcrypt-cost", "4"], &[])?;
        let cluster = Cluster::create(etcd, Transport::Tcp, 1, PATIENCE)?;
        for words in [
            "user add root:sesame",
            "user grant-role root root",
            "role add narrow",
            "role grant-permission narrow readwrite /farkv/pool/map",
            "role grant-permission narrow readwrite /farkv/pool/nodes/ --prefix",
            "user add node:sesame",
            "user grant-role node narrow",
            "auth enable",
        ] {
            output_of(cluster.etcd.control().args(words.split(' ')))?;
        }
        let [password, log] = [tempfile::NamedTempFile::new()?, tempfile::NamedTempFile::new()?];
        fs::write(&password, "sesame")?;
        let login =
            ["--etcd-user", "node", "--etcd-password-file", &password.path().to_string_lossy()];
        let mut node = farkv_tests::harness::programs::kv_server();
        let flags = cluster.node_flags("127.0.0.1:0");
        node.args(flags.iter().map(|it| if it == "error" { "warn" } else { it }));
        node.args(["--when-full", "evict"]).args(login).stderr(log.reopen()?);
        let _node = farkv_tests::harness::Process::start(&mut node)?;
        eventually("it says so", || {
            let said = fs::read_to_string(&log)?;
            Ok(said.contains("polling etcd") && said.contains("permission denied"))
        })?;
        output_of(cluster.target.kv().args(login).args(["put", "key", "value"])).map(drop)
    }
}
