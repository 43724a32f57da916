//! Each kind of flag and variable reads alike in `kv`, `kv-server` and `ycsb`.

use std::{fs, process::Command};

use anyhow::Result;
use farkv_tests::harness::{Node, eventually, programs};
use kv_client::Transport;

use super::{kv, start};
use crate::{Ended, MIB};

#[test]
fn times_sizes_and_transports_are_taken_in_any_case_and_bare_times_as_seconds() -> Result<()> {
    let flags = ["--size", " 4 mib", "--lease", "60", "--transport", "TCP", "--when-full", "Evict"];
    let flags = flags.into_iter().chain(["--listen", " 127.0.0.1:0\r", "--log", "ERROR"]);
    let node = Node::run(programs::kv_server(), flags.map(Into::into).collect(), Transport::Tcp)?;
    let run = |program, command: &[&str], timeout| {
        let common = ["--server", &node.target.address, "--transport", "Tcp", "--timeout", timeout];
        let ended = Ended::of(programs::named(program).args(command).args(common));
        assert_eq!(ended.status, Some(0), "{ended:?}");
        ended
    };
    for timeout in ["60", "60S", " 1.5 Min ", "999years"] {
        run("kv", &["put", "key", "value", "--ttl", "3600"], timeout);
        run("ycsb", &["load", "FarKV", "-p", "recordcount=1", "--cache", " 1 mib"], timeout);
    }
    let seconds: f64 = run("kv", &["ttl", "key"], "60").text().trim().parse()?;
    assert!((3000.0..=3600.0).contains(&seconds));
    run("kv", &["put", "key", "value", "--ttl", "Never"], "60");
    run("kv", &["ttl", "key"], "60").is(0, "never\n");
    Ok(())
}

#[test]
fn a_time_to_live_of_zero_expires_the_key_and_says_so() -> Result<()> {
    let Node { target, .. } = &start()?;
    let put = kv(target, &["put", "--ttl", "0", "key", "value"]);
    assert!(put.status == Some(0) && put.errors.contains("expires the key at once"), "{put:?}");
    eventually("it has expired", || Ok(kv(target, &["get", "key"]).status == Some(1)))
}

#[test]
fn a_blank_variable_is_unset_and_a_line_end_in_one_is_dropped() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("token");
    fs::write(&path, "\u{feff}\r\na-token-of-some-length\r\n")?;
    let node = Node::flagged(&["--token-file", path.to_str().unwrap()], Transport::Tcp, 4 * MIB)?;
    let mut command = programs::named("kv");
    command.args(["put", "key", "value"]).envs([
        ("FARKV_SERVER", format!("{}\r", node.target.address)),
        ("FARKV_TOKEN_FILE", format!("{}\r", path.display())),
        ("FARKV_TOKEN", "\r".into()),
        ("FARKV_TLS_CA", " ".into()),
    ]);
    Ended::of(&mut command).is(0, "");
    Ok(())
}

#[test]
fn an_advertised_host_has_the_port_that_the_node_listens_at() -> Result<()> {
    let node = Node::flagged(&["--advertise", "::1"], Transport::Tcp, 4 * MIB)?;
    assert_eq!(node.says("advertise")?, node.target.address.replace("127.0.0.1", "[::1]"));
    Ok(())
}

/// It has a network namespace of its own, in which the default ports are free.
#[test]
#[cfg(target_os = "linux")]
fn a_host_with_no_port_takes_the_default_in_every_program() -> Result<()> {
    let script = r#"
        PATH=$PATH:/usr/sbin; ip link set lo up
        kv() { (exec -a kv "$SOAK" "$@"); }
        "$NODE" --listen 127.0.0.1 --metrics 127.0.0.1 --size 4MiB --lease 1m --log off & trap "kill $!" EXIT
        kv ready --wait 1m --server 127.0.0.1
        (exec -a ycsb "$SOAK" load --server localhost -p recordcount=7 > /dev/null)
        FARKV_SERVER= kv clear
        ! kv cluster status --server etcd://127.0.0.1/pool 2>&1"#;
    let mut shell: Command = farkv_tests::harness::Island::isolate("bash".as_ref());
    shell.args(["-ec", script]).env("SOAK", programs::soak_path());
    let text = programs::output_of(shell.env("NODE", programs::kv_server_path()))?;
    for part in ["address=127.0.0.1:7420 ", "metrics=127.0.0.1:9420\n", "\n7\n", "127.0.0.1:2379"] {
        assert!(text.contains(part), "{text}");
    }
    Ok(())
}
