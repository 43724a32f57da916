//! The `kv` program.

mod several;
mod values;

use std::{ffi::OsStr, fs::File, io, os::unix::ffi::OsStrExt, time::Instant};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Cluster, Etcd, Node, PATIENCE, Target, eventually, programs},
};
use kv_client::Transport;

use crate::{Ended, MIB, value_of};

over!([shm, tcp, rdma]: the_exit_status_tells_a_miss_from_an_error);

fn start() -> Result<Node> {
    Node::start(Transport::Tcp, 16 * MIB)
}

/// Nodes that keep two copies of each key.
fn cluster(nodes: usize) -> Result<Cluster> {
    Cluster::create(Etcd::start()?, Transport::Tcp, 2, PATIENCE / 15)?.grown(nodes)
}

fn kv(target: &Target, arguments: &[&str]) -> Ended {
    Ended::of(target.kv().args(arguments))
}

fn the_exit_status_tells_a_miss_from_an_error(transport: Transport) -> Result<()> {
    let Node { target, .. } = &Node::start(transport, 4 * MIB)?;
    kv(target, &["get", "key"]).is(1, "");
    kv(target, &["put", "key", "value"]).is(0, "");
    kv(target, &["get", "key"]).is(0, "value");
    kv(target, &["incr", "key"]).failed_with("not a decimal integer");
    kv(target, &["del", "key"]).is(0, "");
    kv(target, &["del", "key"]).is(1, "");
    kv(target, &["incr", "key"]).is(0, "1\n");
    kv(target, &["incr", "key", "-43"]).is(0, "-42\n");
    kv(target, &["check"]).is(0, "sound: keys=1 faults=0\n");
    Ok(())
}

#[test]
fn conditional_forms_exit_with_1_when_they_lose() -> Result<()> {
    let Node { target, .. } = &start()?;
    kv(target, &["version", "key"]).is(1, "");
    let first = kv(target, &["put", "--if-absent", "--print-version", "key", "one"]);
    kv(target, &["version", "key"]).is(0, first.text());
    let first = first.text().trim();
    kv(target, &["put", "key", "no", "--if-absent"]).is(1, "");
    kv(target, &["put", "--if-version", first, "key", "two"]).is(0, "");
    kv(target, &["put", "--if-version", first, "key", "no"]).is(1, "");
    kv(target, &["del", "--if-version", first, "key"]).is(1, "");
    kv(target, &["get", "key"]).is(0, "two");
    let second = kv(target, &["version", "key"]);
    kv(target, &["del", "--if-version", second.text().trim(), "key"]).is(0, "");
    kv(target, &["get", "key"]).is(1, "");
    Ok(())
}

#[test]
fn arguments_and_input_are_any_bytes() -> Result<()> {
    let Node { target, .. } = &start()?;
    let client = target.client()?;
    let pairs: [(&[u8], &[u8]); _] =
        [(b"-k", b"--value"), (b"\xff\n", b"\xfe\n"), (b"-", b""), (b"\\n", b"-1")];
    for (key, value) in pairs {
        let [key_argument, value_argument] = [key, value].map(OsStr::from_bytes);
        Ended::of(target.kv().arg("put").args([key_argument, value_argument])).is(0, "");
        assert_eq!(value_of(&client, key)?.unwrap(), value);
        Ended::of(target.kv().arg("get").arg(key_argument)).is(0, value);
    }
    kv(target, &["put", "--", "--help", "--if-absent"]).is(0, "");
    kv(target, &["get", "--", "--help"]).is(0, "--if-absent");
    for input in [data::value(0, 0, 600_000), b"-".to_vec(), Vec::new()] {
        Ended::fed(target.kv().args(["put", "key", "-"]), &input)?.is(0, "");
        kv(target, &["get", "key"]).is(0, input);
    }
    Ok(())
}

#[test]
fn a_time_to_live_is_set_read_and_changed() -> Result<()> {
    let Node { target, .. } = &start()?;
    let seconds = || kv(target, &["ttl", "key"]).text().trim().parse::<f64>();
    kv(target, &["put", "--ttl", "1h", "key", "10"]).is(0, "");
    kv(target, &["incr", "key"]).is(0, "11\n");
    assert!((3000.0..=3600.0).contains(&seconds()?));
    kv(target, &["incr", "key", "--ttl", "2h"]).is(0, "12\n");
    assert!(seconds()? > 3600.0);
    kv(target, &["expire", "key", "never"]).is(0, "");
    kv(target, &["ttl", "key"]).is(0, "never\n");
    kv(target, &["len", "key"]).is(0, "2\n");
    kv(target, &["expire", "key", "0s"]).is(0, "");
    eventually("it expires", || Ok(kv(target, &["get", "key"]).status == Some(1)))?;
    for command in [&["ttl", "key"][..], &["len", "key"], &["expire", "key", "1s"]] {
        kv(target, command).is(1, "");
    }
    Ok(())
}

#[test]
fn bad_input_is_refused_with_its_cause() -> Result<()> {
    let Node { target, .. } = &start()?;
    let put = || {
        let mut command = target.kv();
        command.args(["put", "key", "-"]);
        command
    };
    Ended::of(put().stdin(File::open("/dev/zero")?)).failed_with("too large");
    Ended::fed(&mut put(), &vec![0; 16 << 20])?.failed_with("the limit is");
    kv(target, &["put", "--ttl", "soon", "key", "value"]).failed_with("--ttl");
    kv(target, &["expire", "key", "30x"]).failed_with("such as 500ms");
    kv(target, &["get", ""]).failed_with("cannot be empty");
    kv(target, &["get", &"k".repeat(4097)]).failed_with("the limit is 4096");
    kv(target, &["get", "--escaped", r"\q"]).failed_with("backslash");
    kv(target, &["incr", "key", "1.5"]).failed_with("1.5");
    kv(target, &["put", "--if-absnt", "key", "value"]).failed_with("unexpected argument");
    kv(target, &["put", "--if-absent", "--if-version", "1", "key", "v"])
        .failed_with("cannot be used");
    for (flag, value) in [("--transport", "udp"), ("--timeout", "0s"), ("--timeout", "-1")] {
        let arguments = ["stats", "--server", &target.address, &format!("{flag}={value}")];
        Ended::of(programs::named("kv").args(arguments)).failed_with(flag);
    }
    kv(target, &["scan"]).is(0, "");
    Ok(())
}

#[test]
fn scan_prints_lines_that_are_safe_and_name_their_keys() -> Result<()> {
    let Node { target, .. } = &start()?;
    let client = target.client()?;
    let keys: [&[u8]; _] =
        [b"a\nb", b"a\\nb", b"\x1b[2J", b"\xff", "größe".as_bytes(), b"-x", b"n\0"];
    keys.iter().try_for_each(|key| client.put(key, key).map(drop))?;

    let scan = kv(target, &["scan"]);
    assert_eq!((scan.status, scan.text().lines().count()), (Some(0), keys.len()));
    assert!(!scan.text().contains(|it: char| it.is_control() && it != '\n'), "{scan:?}");
    let get = |line| kv(target, &["get", "--escaped", "--", line]).out;
    let values: Vec<_> = scan.text().lines().map(get).collect();
    assert!(keys.iter().all(|key| values.iter().any(|value| value == key)), "{values:?}");

    kv(target, &["scan", "--prefix", "-"]).is(0, "-x\n");
    kv(target, &["scan", "--escaped", "--prefix", r"a\n"]).is(0, "a\\nb\n");
    kv(target, &["scan", "-0", "--prefix", "a\n"]).is(0, "a\nb\0");
    kv(target, &["scan", "-0", "--prefix", "n"]).failed_with("holds a NUL");
    Ok(())
}

#[test]
fn a_closed_pipe_ends_it_quietly_and_in_good_order() -> Result<()> {
    let Node { target, .. } = &start()?;
    data::put(&target.client()?, 0..2000, data::sized(10))?;
    for arguments in [&["scan"][..], &["get", &data::key(1)], &["stats"], &["check"]] {
        let (_, writer) = io::pipe()?;
        let ended = Ended::of(target.kv().args(arguments).stdout(writer));
        assert_eq!((ended.status, &*ended.errors), (Some(0), ""));
    }
    assert_eq!(target.stats()?.fenced_clients, 0);
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn output_that_cannot_be_written_is_an_error() -> Result<()> {
    let Node { target, .. } = &start()?;
    target.client()?.put("key", "value")?;
    let full = File::options().write(true).open("/dev/full")?;
    Ended::of(target.kv().args(["get", "key"]).stdout(full)).failed_with("No space");
    Ok(())
}

#[test]
fn stats_show_keys_bytes_index_clients_and_cleaning() -> Result<()> {
    let Node { target, .. } = &start()?;
    let client = target.client()?;
    data::put(&client, 0..100, data::sized(91))?;

    let json: serde_json::Value = serde_json::from_slice(&kv(target, &["stats", "--json"]).out)?;
    for (name, number) in [("keys", 100), ("live_bytes", 12_800), ("clients", 1)] {
        assert_eq!(json[name], number, "{name}");
    }
    for name in ["dead_bytes", "free_bytes", "index_load", "cleaned_segments", "moved_bytes"] {
        assert!(json[name].is_number(), "{name}");
    }
    let table = kv(target, &["stats"]);
    let words = table.text().split_whitespace().collect::<Vec<_>>().join(" ");
    for part in ["keys 100", "live 12.5 KiB", "dead", "free", "load 9.9%", "clients 1", "cleaning"]
    {
        assert!(words.contains(part), "{words}");
    }
    Ok(())
}

/// `age` is at least that of the youngest node.
fn expect_hits_uptime_version_and_policy(
    target: &Target,
    policy: &str,
    age: Instant,
) -> Result<()> {
    let json =
        || serde_json::from_slice::<serde_json::Value>(&kv(target, &["stats", "--json"]).out);
    let (first, between) = (json()?, Instant::now());
    assert!(first["hit_rate"].is_null() && first["hits"] == 0, "{first}");
    let client = target.client()?;
    data::put(&client, 0..30, data::sized(10))?;
    (0..40).try_for_each(|it| client.get(data::key(it)).map(drop))?;
    assert!(!client.contains("absent")? && !client.delete("absent")?);
    eventually("the gets are reported", || Ok(client.stats()?.hit_rate == Some(0.75)))?;

    let (least, json) = (between.elapsed().as_secs_f64(), json()?);
    assert!(json["hits"] == 30 && json["misses"] == 10 && json["hit_rate"] == 0.75, "{json}");
    assert!(json["when_full"] == policy && json["version"] == env!("CARGO_PKG_VERSION"), "{json}");
    let uptime = json["uptime_seconds"].as_f64().unwrap();
    assert!((least..age.elapsed().as_secs_f64()).contains(&uptime), "{json}");
    let table = kv(target, &["stats"]);
    let lines =
        ["hit rate  75.0% (30 hits, 10 misses)\n", &format!("policy    {policy} when full\n")];
    assert!(lines.iter().all(|it| table.text().contains(it)), "{table:?}");
    assert!(table.text().ends_with(concat!("s\nversion   ", env!("CARGO_PKG_VERSION"), "\n")));
    Ok(())
}

#[test]
fn stats_show_a_nodes_hit_rate_uptime_version_and_policy() -> Result<()> {
    let (age, node) = (Instant::now(), Node::evicting(Transport::Tcp, 4 * MIB)?);
    expect_hits_uptime_version_and_policy(&node.target, "evict", age)
}

#[test]
#[ignore = "needs etcd, which `scripts/test outside` provides"]
fn outside_stats_show_a_clusters_hit_rate_uptime_version_and_policy() -> Result<()> {
    let cluster = cluster(2)?;
    kv(&cluster.target, &["ready", "--wait", "1m"]).is(0, "");
    kv(&cluster.target, &["alive"]).failed_with("only a node");
    let (age, cluster) = (Instant::now(), cluster.grown(1)?);
    expect_hits_uptime_version_and_policy(&cluster.target, "refuse", age)
}
