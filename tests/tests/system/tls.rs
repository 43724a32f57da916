//! TLS on the control and `tcp` connections.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{
        Node, Target, eventually,
        programs::{self, shell},
    },
};
use kv_client::{Error, Transport};
use tempfile::TempDir;

use crate::{Ended, MIB, scaled};

/// These need `openssl`, which `scripts/test outside` provides.
mod outside {
    use super::*;

    over!([shm, tcp, rdma]: everything_works_in_tls);

    #[test]
    fn neither_side_settles_for_less() -> Result<()> {
        let ((Node { target, .. }, folder), plain) =
            (&start(Transport::Tcp)?, Node::start(Transport::Tcp, 4 * MIB)?);
        let by_name =
            Target { address: target.address.replace("127.0.0.1", "localhost"), ..target.clone() };
        for (target, authority, words) in [
            (target, None, "the node speaks TLS"),
            (target, Some("stranger.pem"), "UnknownIssuer"),
            (&by_name, Some("authority.pem"), "not valid for name"),
            (&plain.target, Some("authority.pem"), "does not speak TLS"),
        ] {
            let attempt = target.client_with(|it| {
                authority.iter().fold(it, |it, name| it.tls_ca(folder.path().join(name)))
            });
            let error: Error = attempt.unwrap_err().downcast()?;
            assert!(matches!(&error, Error::Denied(why) if why.contains(words)), "{error}");
        }
        for (key, words) in
            [("stranger.key", "cannot use"), ("node.pem", "cannot read a private key")]
        {
            let mut command = programs::kv_server();
            Ended::of(command.current_dir(folder).args([
                "--tls-cert",
                "node.pem",
                "--tls-key",
                key,
            ]))
            .failed_with(words);
        }
        Ok(())
    }

    fn everything_works_in_tls(transport: Transport) -> Result<()> {
        let (mut node, folder) = start(transport)?;
        let authority: PathBuf = folder.path().join("authority.pem");
        let client = node.target.client_with(|it| it.tls_ca(&authority))?;
        let (keys, bytes) =
            (0..scaled(transport, 20_000, 500), scaled(transport, 3_000_000, 300_000));
        data::put(&client, keys.clone(), data::sized(100))?;
        data::put(&client, [1 << 20; 8], data::sized(bytes))?;
        if transport == Transport::Tcp {
            // This leaves a reply to be thrown away.
            node.process.stop()?;
            assert!(
                client.with_timeout(Duration::from_millis(50)).get(data::key(1 << 20)).is_err()
            );
            node.process.resume()?;
        }
        data::verify(&client, [1 << 20], data::sized(bytes))?;
        data::verify(&client, keys, data::sized(100))?;
        eventually("a report has come", || Ok(!client.node_metrics()?.series.is_empty()))?;
        assert_eq!((client.metrics().reconnections, client.check()?.faults), (0, 0));
        Ended::of(node.target.kv().env("FARKV_TLS_CA", authority).args(["incr", "count"]))
            .is(0, "1\n");
        Ok(())
    }
}

/// A folder with an authority, a node's certificate from it, and a stranger's.
pub fn certificates() -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    shell(&format!(
        "cd '{}'
        new() {{ openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$1 -keyout $1.key -out $1.pem ${{@:2}}; }}
        new authority; new stranger
        new node -CA authority.pem -CAkey authority.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        folder.path().display()
    ))?;
    Ok(folder)
}

fn start(transport: Transport) -> Result<(Node, TempDir)> {
    let folder = certificates()?;
    let [certificate, key] =
        ["node.pem", "node.key"].map(|it| folder.path().join(it).display().to_string());
    Ok((
        Node::flagged(&["--tls-cert", &certificate, "--tls-key", &key], transport, 32 * MIB)?,
        folder,
    ))
}
