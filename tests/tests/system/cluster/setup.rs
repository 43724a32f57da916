//! Making a cluster, and getting into its etcd.

use std::{fs, net::Ipv4Addr};

use anyhow::Result;
use farkv_tests::harness::{Cluster, Etcd, Node, PATIENCE, Target, eventually, programs};
use kv_client::{Error, EtcdCredentials, Token, Transport};

use super::steady;
use crate::{Ended, tls::certificates, value_of};

mod outside {
    use super::*;

    over!([tcp]:
        each_mistake_in_setting_up_is_named,
        etcd_may_ask_for_a_certificate,
        etcd_may_ask_for_a_password_and_lose_a_member,
        nodes_share_tokens_and_tls_and_a_reader_only_reads,
    );
}

fn each_mistake_in_setting_up_is_named(transport: Transport) -> Result<()> {
    let cluster = steady(transport, 2, 2)?;
    let kv = |words: &str| Ended::of(cluster.target.kv().args(words.split(' ')));
    kv("cluster create --replicas 2").is(0, "exists: cluster=pool replicas=2\n");
    kv("cluster create --replicas 3").failed_with("with --replicas 2");
    kv("cluster create --replicas 4").failed_with("1..=3");
    kv("cluster drain nobody:1").failed_with("no node");
    kv(&format!("cluster drain {}", cluster.nodes[0].target.address))
        .failed_with("add a node first");
    kv("ready").is(0, "");
    let status = kv("cluster status");
    assert!(
        status.status == Some(0) && status.text().starts_with("healthy: replicas=2"),
        "{status:?}"
    );
    Ended::of(cluster.nodes[0].target.kv().args(["cluster", "status"]))
        .failed_with("etcd://HOST:PORT/NAME");
    let other = Target { address: cluster.target.address.replace("pool", "other"), transport };
    Ended::of(other.kv().args(["get", "key"])).failed_with("kv cluster create");
    Ended::of(cluster.target.over(Transport::Shm).kv().args(["get", "key"])).failed_with("not shm");

    let mut astray = programs::kv_server();
    astray.args([
        "--listen",
        "127.0.0.1:0",
        "--size",
        "4MiB",
        "--advertise",
        "127.0.0.1:1",
        "--etcd",
        &cluster.etcd.endpoints,
        "--cluster",
        "pool",
    ]);
    let log = tempfile::NamedTempFile::new()?;
    let _astray = farkv_tests::harness::Process::start(astray.stderr(log.reopen()?))?;
    eventually("it says why it stays out", || {
        Ok(fs::read_to_string(&log)?.contains("cannot join"))
    })?;
    assert_eq!(cluster.settle()?["state"], "healthy");

    for (flags, words) in [
        ("--listen 127.0.0.1:0 --when-full evict", "--when-full refuse"),
        ("--listen 127.0.0.1:0 --transport shm", "not shm"),
        ("--listen 127.0.0.1:0 --snapshot file", "kv dump"),
        ("--listen 127.0.0.1:0 --etcd-user nobody", "a user and a password"),
        ("--listen 0.0.0.0:0 --insecure", "--advertise"),
    ] {
        let joining = ["--etcd", &cluster.etcd.endpoints, "--cluster", "pool"];
        Ended::of(programs::kv_server().args(joining).args(flags.split(' '))).failed_with(words);
    }
    Ok(())
}

/// Makes a cluster of one node with these flags, and uses it. Without them nobody gets in.
fn use_with(etcd: &Etcd, flags: &[&str], transport: Transport) -> Result<(Target, Node)> {
    let target = Target { address: format!("etcd://{}/pool", etcd.endpoints), transport };
    let own = [
        "--listen",
        "127.0.0.1:0",
        "--log",
        "error",
        "--size",
        "4MiB",
        "--etcd",
        &etcd.endpoints,
        "--cluster",
        "pool",
    ];
    // A node may start before its cluster is made.
    let node = Node::run(
        programs::kv_server(),
        own.iter().chain(flags).map(|&it| it.to_owned()).collect(),
        transport,
    )?;
    programs::output_of(target.kv().args(flags).args(["cluster", "create", "--replicas", "1"]))?;
    Ended::of(target.kv().args(flags).args(["incr", "count"])).is(0, "1\n");
    Ended::of(target.kv().args(["get", "count"])).failed_with("etcd");
    Ok((target, node))
}

fn etcd_may_ask_for_a_certificate(transport: Transport) -> Result<()> {
    let folder = certificates()?;
    let [ca, cert, key, other] = &["authority.pem", "node.pem", "node.key", "stranger.key"]
        .map(|it| folder.path().join(it).display().to_string());
    let flags =
        ["--client-cert-auth", "--trusted-ca-file", ca, "--cert-file", cert, "--key-file", key];
    let etcd = Etcd::with(
        Ipv4Addr::LOCALHOST.into(),
        1,
        &flags,
        &["--cacert", ca, "--cert", cert, "--key", key],
    )?;
    let (target, _node) =
        use_with(&etcd, &["--etcd-ca", ca, "--etcd-cert", cert, "--etcd-key", key], transport)?;
    let kv =
        |flags: &[&str]| Ended::of(target.kv().args(["get", "count", "--etcd-ca", ca]).args(flags));
    kv(&[]).failed_with("etcd");
    kv(&["--etcd-cert", cert, "--etcd-key", other]).failed_with("is not the key");

    let mut credentials = EtcdCredentials::default();
    [credentials.ca, credentials.certificate, credentials.private_key] =
        [ca, cert, key].map(|it| Some(it.into()));
    assert_eq!(target.client_with(|it| it.etcd(credentials))?.increment("count", 1)?, 2);
    Ok(())
}

fn etcd_may_ask_for_a_password_and_lose_a_member(transport: Transport) -> Result<()> {
    let mut etcd = Etcd::with(Ipv4Addr::LOCALHOST.into(), 3, &["--bcrypt-cost", "4"], &[])?;
    for words in ["user add root:sesame", "user grant-role root root", "auth enable"] {
        programs::output_of(etcd.control().args(words.split(' ')))?;
    }
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, "\u{feff}sesame\r\n")?;
    let (target, _node) = use_with(
        &etcd,
        &["--etcd-user", "root", "--etcd-password-file", &file.path().to_string_lossy()],
        transport,
    )?;
    let kv = |password| {
        Ended::of(
            target
                .kv()
                .env("FARKV_ETCD_USER", "root")
                .env("FARKV_ETCD_PASSWORD", password)
                .args(["get", "count"]),
        )
    };
    kv("barley").failed_with("invalid user ID or password");
    etcd.members[0].kill()?;
    eventually("the others have a leader", || Ok(kv("sesame").out == b"1"))
}

fn nodes_share_tokens_and_tls_and_a_reader_only_reads(transport: Transport) -> Result<()> {
    let (folder, tokens) =
        (certificates()?, ["the-token-of-the-writers", "the-token-of-the-readers"]);
    let mut cluster = Cluster::create(Etcd::start()?, transport, 2, PATIENCE)?;
    let [ca, cert, key] = ["authority.pem", "node.pem", "node.key"]
        .map(|it| folder.path().join(it).display().to_string());
    cluster.flags.extend(["--tls-cert", &cert, "--tls-key", &key].map(str::to_owned));
    Ended::of(programs::kv_server().args(cluster.node_flags("127.0.0.1:0")))
        .failed_with("--tls-ca");
    cluster.flags.extend(["--tls-ca".to_owned(), ca.clone()]);
    for (flag, token) in ["--token-file", "--read-token-file"].into_iter().zip(tokens) {
        fs::write(folder.path().join(flag), token)?;
        cluster.flags.extend([flag.to_owned(), folder.path().join(flag).display().to_string()]);
    }
    let cluster = cluster.grown(2)?;
    let client = |token: &str| {
        cluster.target.client_with(|it| {
            it.tls_ca(&ca).timeout(std::time::Duration::MAX).token(token.parse::<Token>().unwrap())
        })
    };
    let (writer, reader) = (client(tokens[0])?, client(tokens[1])?);
    writer.put("key", "value")?;
    assert_eq!(
        (value_of(&reader, "key")?, value_of(&reader, "other")?),
        (Some(b"value".into()), None)
    );
    assert!(matches!(
        (reader.put("key", ""), reader.delete("other")),
        (Err(Error::Denied(_)), Err(Error::Denied(_)))
    ));
    assert_eq!((reader.check()?.faults, reader.scan("").count()), (0, 1));
    assert!(matches!(
        client("the-token-of-nobody-at-all").unwrap_err().downcast()?,
        Error::Denied(_)
    ));
    Ok(())
}
