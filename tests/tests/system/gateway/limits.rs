//! Each bound, and that the gateway goes on serving others past it.

use std::net::Shutdown;

use anyhow::Result;
use farkv_tests::harness::{Gateway, Resp, eventually};

use super::converse;

#[test]
fn a_request_or_a_transaction_that_is_too_long_is_refused_before_it_has_come() -> Result<()> {
    let gateway = Gateway::alone(&["--max-buffer", "1MiB"])?;
    for (start, words) in [
        ("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$2000000\r\n", "over the limit"),
        ("*2000000\r\n", "multibulk length"),
    ] {
        let mut resp = gateway.connect()?;
        resp.send(start)?;
        assert!(resp.read()?.to_string().contains(words) && resp.is_closed());
    }
    let (mut resp, value) = (gateway.connect()?, "v".repeat(400_000));
    resp.call(&["MSET", "a", &value, "b", &value])?;
    converse(&mut resp, "MGET a b a => -ERR the reply is over the limit..\nMULTI => +OK")?;
    let replies: Result<Vec<_>> =
        (0..3).map(|_| Ok(resp.call(&["SET", "c", &value])?.to_string())).collect();
    assert!(replies?.iter().any(|it| it.starts_with("-ERR the transaction is over")));
    converse(&mut resp, "EXEC => -EXECABORT..\nEXISTS c => :0")?;
    assert!(
        resp.call(&["SET", &"k".repeat(4097), "v"])?
            .to_string()
            .starts_with("-ERR the key is too large")
    );
    Ok(())
}

#[test]
fn a_client_that_never_reads_is_closed() -> Result<()> {
    for flag in ["--max-buffer", "--max-total-buffer"] {
        let gateway = Gateway::alone(&[flag, "2MiB", "--metrics", "127.0.0.1:0"])?;
        let (mut hoarder, mut other) = (gateway.connect()?, gateway.connect()?);
        other.call(&["SET", "key", &"v".repeat(30_000)])?;
        hoarder.send("GET key\r\n".repeat(5000))?;
        eventually("it is closed", || {
            Ok(super::operating::fetch(&gateway, "metrics")?.contains("overflows_total 1"))
        })?;
        assert!(std::iter::from_fn(|| hoarder.read().ok()).count() < 5000);
        converse(&mut other, "STRLEN key => :30000")?;
    }
    Ok(())
}

/// redis-py sends all of a pipeline before it reads, and `nc` then ends its side.
#[test]
fn a_pipeline_may_be_longer_than_the_sockets_hold() -> Result<()> {
    let (gateway, value) = (Gateway::alone(&[])?, "v".repeat(200));
    let mut resp = gateway.connect()?;
    resp.send(Resp::encode(&["SET", "key", &value, "GET"]).repeat(60_000))?;
    resp.0.get_ref().shutdown(Shutdown::Write)?;
    assert_eq!(
        std::iter::from_fn(|| resp.read().ok()).filter(|it| it.bytes == value.as_bytes()).count(),
        59_999
    );
    Ok(())
}

#[test]
fn connections_beyond_the_limit_are_told_so() -> Result<()> {
    let gateway = Gateway::alone(&["--max-clients", "1"])?;
    let mut first = gateway.connect()?;
    converse(&mut first, "PING => +PONG")?;
    assert_eq!(gateway.connect()?.read()?.to_string(), "-ERR max number of clients reached");
    drop(first);
    eventually("there is room", || Ok(gateway.connect()?.ask("PING").is_ok_and(|it| it == "+PONG")))
}

#[test]
fn a_full_store_says_how_far_a_command_got() -> Result<()> {
    let (gateway, value) = (Gateway::alone(&[])?, "v".repeat(7 << 20));
    let mut resp = gateway.connect()?;
    let pairs = ["a", "b", "c", "d", "e"].map(|key| [key, &value]);
    let reply = resp.call(&[&["MSET"], pairs.as_flattened()].concat())?.to_string();
    let written = resp.ask("DBSIZE")?;
    assert!(
        reply.starts_with("-OOM") && reply.ends_with(&format!("first {} keys", &written[1..])),
        "{reply}"
    );
    converse(
        &mut resp,
        "HSET a b c => -ERR unknown command 'HSET': the FarKV gateway serves only strings and keys",
    )
}

#[test]
fn writes_that_fail_together_in_a_round_are_all_answered() -> Result<()> {
    let gateway = Gateway::alone(&[])?;
    let mut all: Vec<_> = (0..6).map(|_| gateway.connect()).collect::<Result<_>>()?;
    // The others' requests come while it runs, and so share a round.
    all[0].send("EVAL 'while true do end' 1 other\r\n")?;
    all[1..].iter_mut().try_for_each(|it| it.send("SETRANGE key 30000000 x\r\n"))?;
    for resp in &mut all[1..] {
        assert!(resp.read()?.to_string().contains("value is too large"));
    }
    converse(
        &mut all[1],
        "SETRANGE key 300000 x => :300001\nAPPEND key y => :300002\nGETRANGE key -2 -1 => $xy",
    )
}
