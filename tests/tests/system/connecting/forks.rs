//! Processes that fork. Every lease is so long that only a closed socket can tell of an end.

use anyhow::Result;
use farkv_tests::{
    harness::{Node, PATIENCE, Process, Target, eventually},
    workers::forking::check_nothing_is_kept,
};
use kv_client::Transport;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::{MIB, scaled, value_of};

over!([shm, tcp, rdma]:
    a_killed_parent_is_noticed_at_once_while_its_child_lives,
    a_node_that_ends_frees_its_port_and_its_region_while_a_child_lives,
    a_child_that_uses_and_drops_what_it_inherits_leaves_its_parent_alone,
    forks_while_other_threads_connect_leave_no_child_hanging,
);

/// Has a worker fork a child that never uses FarKV. Returns its id, once it has run.
fn idle_child(parent: &mut Process) -> Result<String> {
    let child = parent.ask("idle")?;
    let state = || std::fs::read_to_string(format!("/proc/{child}/stat"));
    eventually("the child sleeps", || Ok(state()?.contains(") S ")))?;
    Ok(child)
}

/// Has a worker start a node inside its process.
fn node_in(parent: &mut Process, transport: Transport) -> Result<(TempDir, Target)> {
    let folder = tempfile::tempdir_in("/dev/shm")?;
    let address = parent.ask(&format!("serve {}", folder.path().display()))?;
    Ok((folder, Target { address, transport }))
}

fn a_killed_parent_is_noticed_at_once_while_its_child_lives(transport: Transport) -> Result<()> {
    let node = Node::start(transport, 4 * MIB)?;
    let mut parent = node.target.worker(&["fork"])?;
    let child = idle_child(&mut parent)?;
    check_nothing_is_kept(&child)?;
    assert_eq!(node.target.stats()?.clients, 1);
    parent.signal(Signal::KILL)?;
    eventually("the node notices", || Ok(node.target.stats()?.clients == 0))?;
    check_nothing_is_kept(&child)
}

fn a_node_that_ends_frees_its_port_and_its_region_while_a_child_lives(
    transport: Transport,
) -> Result<()> {
    let other = Node::start(transport, 4 * MIB)?;
    for end in ["stop", "kill"] {
        let mut parent = other.target.worker(&["fork"])?;
        let (folder, target) = node_in(&mut parent, transport)?;
        let client = target.client()?;
        client.put("key", end)?;
        let child = idle_child(&mut parent)?;
        check_nothing_is_kept(&child)?;
        if end == "stop" {
            assert_eq!(parent.ask("stop")?, "done");
        } else {
            parent.signal(Signal::KILL)?;
            eventually("the parent has ended", || Ok(parent.signal(Signal::KILL).is_err()))?;
        }

        let [region, socket] = ["region", "socket"].map(|it| folder.path().join(it));
        let (region, socket) = (region.to_string_lossy(), socket.to_string_lossy());
        let flags = ["--listen", &target.address, "--region", &region, "--socket", &socket];
        let _next = Node::with_flags(&flags, transport, 4 * MIB, 30 * PATIENCE)?;
        assert_eq!(value_of(&client, "key")?, Some(end.into()));
        check_nothing_is_kept(&child)?;
    }
    Ok(())
}

fn a_child_that_uses_and_drops_what_it_inherits_leaves_its_parent_alone(
    transport: Transport,
) -> Result<()> {
    let node = Node::start(transport, 8 * MIB)?;
    let mut parent = node.target.worker(&["fork"])?;
    let (folder, inner) = node_in(&mut parent, transport)?;
    assert_eq!(parent.ask("misuse")?, "done");
    assert_eq!(node.target.stats()?.fenced_clients, 0);

    inner.client()?.put("key", "value")?;
    let address = folder.path().join("socket").display().to_string();
    assert!(Target { address, transport }.client()?.contains("key")?);
    node.target.check()
}

fn storm(target: &Target, children: u32) -> Result<()> {
    assert_eq!(target.worker(&["fork"])?.ask(&format!("storm {children}"))?, "done");
    assert_eq!(value_of(&target.client()?, "children")?, Some(children.to_string().into()));
    Ok(())
}

fn forks_while_other_threads_connect_leave_no_child_hanging(transport: Transport) -> Result<()> {
    let node = Node::start(transport, 16 * MIB)?;
    storm(&node.target, scaled(transport, 100, 10))
}

#[cfg(feature = "tls")]
#[test]
fn a_clusters_client_forks_as_a_nodes_does() -> Result<()> {
    use farkv_tests::harness::{Cluster, Etcd};

    let cluster = Cluster::create(Etcd::start()?, Transport::Tcp, 1, PATIENCE)?.grown(1)?;
    let mut parent = cluster.target.worker(&["fork"])?;
    assert_eq!(parent.ask("misuse")?, "done");
    check_nothing_is_kept(&idle_child(&mut parent)?)?;
    storm(&cluster.target, 20)
}
