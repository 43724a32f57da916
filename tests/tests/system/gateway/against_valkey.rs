//! The same requests go to the gateway and to a real Valkey, and every reply must agree.
//!
//! What differs is listed in docs/redis.md. The grammar leaves those cases out, and [`agree`] allows for two.

use std::{net::TcpListener, process::Command as Program};

use anyhow::Result;
use farkv_tests::harness::{Frame, Gateway, Node, Process, Resp, eventually};
use kv_client::Transport;

use super::commands::{Command, Grammar};
use crate::{MIB, scaled};

mod outside {
    use super::*;

    over!(#[ignore = "needs Valkey, which `scripts/test outside` provides"] [shm, tcp]: random_commands_get_the_same_replies);
    over!([rdma]: random_commands_get_the_same_replies_from_a_card);

    #[cfg(feature = "rdma")]
    fn random_commands_get_the_same_replies_from_a_card(transport: Transport) -> Result<()> {
        random_commands_get_the_same_replies(transport)
    }

    #[test]
    #[ignore = "needs Valkey, which `scripts/test outside` provides"]
    fn typed_and_broken_requests_get_the_same_replies() -> Result<()> {
        let (gateway, (_valkey, address)) = (Gateway::alone(&[])?, valkey()?);
        let long_line = "a".repeat(70_000);
        for request in [
            "ECHO \"a\\x41\\n\\q \\xzz\"\r\n",
            "echo 'a\\'b\\n'\n",
            "\r\n\n \t echo\ta \r\n",
            "echo a\"b c\"\r\n",
            "echo \"\"\r\n",
            "echo \"a\"b\r\n",
            "echo \"a\r\n",
            "echo 'a\r\n",
            "*0\r\n*-1\r\nping\r\n",
            "*x\r\n",
            "*01\r\n",
            "*3000000000\r\n",
            "*1\r\n:4\r\n",
            "*1\r\n$-1\r\n",
            "*1\r\n$x\r\n",
            "*1\r\n$536870913\r\n",
            "*1\r\n$4\r\npingxx",
            "quit\r\n",
            "reset\r\n",
            "hello 4\r\n",
            "hello x\r\n",
            "hello 3 junk\r\n",
            "hello 3 setname 'a b'\r\n",
            "auth default x\r\n",
            "auth other x\r\n",
            "command getkeys mset a 1 b 2\r\n",
            "eval 'return 1' 2 a\r\n",
            "role\r\n",
            "readonly\r\n",
            &long_line,
            "set t v pxat 4000000000499\r\nexpiretime t\r\npexpireat t 4000000000500\r\nexpiretime t\r\npexpiretime t\r\n",
            "multi\r\nmulti\r\nexec\r\n",
            "multi\r\nwatch a\r\nexec\r\n",
            "multi\r\nexec x\r\nexec\r\n",
            "multi\r\nreset\r\nexec\r\n",
        ] {
            let replies = [&gateway.address, &address].map(|address| {
                let mut resp = Resp::connect(address)?;
                resp.send(if request == long_line {
                    request.to_owned()
                } else {
                    format!("{request}\r\nquit\r\n")
                })?;
                anyhow::Ok(Vec::from_iter(std::iter::from_fn(|| resp.read().ok())))
            });
            let [ours, theirs] = replies;
            assert_eq!(ours?, theirs?, "{:?}", &request[..request.len().min(80)]);
        }
        Ok(())
    }
}

/// Also returns its address.
fn valkey() -> Result<(Process, String)> {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let flags = format!(
        "--bind 127.0.0.1 --port {} --databases 1 --loglevel warning --save",
        address.port()
    );
    let process = Process::start(Program::new("valkey-server").args(flags.split(' ')).arg(""))?;
    eventually("Valkey listens", || Ok(Resp::connect(&address.to_string()).is_ok()))?;
    Ok((process, address.to_string()))
}

/// The two servers' clocks are read at different moments, and a script's error ends with where it was raised.
fn agree(ours: &Frame, theirs: &Frame, tells_time: bool) -> bool {
    let number =
        |it: &Frame| str::from_utf8(&it.bytes).ok()?.parse::<i64>().ok().filter(|&it| it > 100_000);
    let cause = |it: &Frame| it.to_string().split(" script: ").next().map(str::to_owned);
    let is_same = match ours.mark {
        b':' if tells_time && let Some((a, b)) = number(ours).zip(number(theirs)) => {
            a.abs_diff(b) < 10_000.max(a as u64 >> 22).min(200_000)
        }
        b'-' => cause(ours) == cause(theirs),
        _ => ours.bytes == theirs.bytes,
    };
    is_same
        && ours.mark == theirs.mark
        && ours.items.iter().zip(&theirs.items).all(|(a, b)| agree(a, b, tells_time))
}

/// A connection to each.
struct Pair([Resp; 2]);

impl Pair {
    /// Sends some commands as one pipeline.
    fn send(&mut self, commands: &[Command]) -> Result<()> {
        let bytes = Vec::from_iter(commands.iter().flat_map(|it| Resp::encode(it)));
        self.0.iter_mut().try_for_each(|it| it.send(&bytes))?;
        let lines = Vec::from_iter(
            commands.iter().map(|it| it.join(&b'|').escape_ascii().to_string().to_lowercase()),
        );
        let tells_time =
            lines.iter().any(|it| ["ttl|", "expiretime|"].iter().any(|name| it.contains(name)));
        for line in &lines {
            let mut replies = [self.0[0].read()?, self.0[1].read()?];
            // Keys come in no order.
            for reply in
                replies.iter_mut().filter(|_| line.starts_with("keys") || line.starts_with("scan"))
            {
                reply.items.iter_mut().for_each(|it| it.items.sort());
                reply.items.sort();
            }
            assert!(
                agree(&replies[0], &replies[1], tells_time),
                "{line} gave {replies:?} in {lines:#?}"
            );
        }
        Ok(())
    }
}

fn words(text: &[&str]) -> Command {
    text.iter().map(|it| it.as_bytes().to_vec()).collect()
}

fn random_commands_get_the_same_replies(transport: Transport) -> Result<()> {
    let node = Node::start(transport, 32 * MIB)?;
    let (gateway, (_valkey, address)) =
        (Gateway::start(&node.target, &["--script-timeout", "2m"])?, valkey()?);
    let connect = || anyhow::Ok(Pair([gateway.connect()?, Resp::connect(&address)?]));
    let seeds =
        std::env::var("FARKV_TEST_SEEDS").map_or(Ok(scaled(transport, 20, 2)), |it| it.parse())?;
    for seed in 0..seeds {
        let (grammar, mut pair, mut other) = (&mut Grammar::new(seed), connect()?, connect()?);
        println!("seed {seed}");
        pair.send(&[words(&["flushall"])])?;
        pair.0
            .iter_mut()
            .try_for_each(|it| it.ask(["hello 2", "hello 3"][seed as usize % 2]).map(drop))?;
        for _ in 0..scaled(transport, 1000, 100) {
            let (key, count) = (grammar.key(), grammar.rng.usize(1..6));
            match grammar.rng.u8(..10) {
                0..3 => transact(grammar, &key, &mut pair, &mut other)?,
                3 | 4 => {
                    let script =
                        ["return redis.call(unpack(ARGV))", "return {redis.pcall(unpack(ARGV))}"]
                            [count % 2];
                    pair.send(&[
                        [words(&["eval", script, "1", &key]), grammar.on_key(&key)].concat()
                    ])?;
                }
                _ => pair.send(&Vec::from_iter((0..count).map(|_| grammar.any())))?,
            }
        }
    }
    node.target.check()
}

/// A transaction that may watch its key, which another connection may then change.
fn transact(grammar: &mut Grammar, key: &str, pair: &mut Pair, other: &mut Pair) -> Result<()> {
    let watches = grammar.rng.bool();
    if watches {
        pair.send(&[words(&["watch", key])])?;
        let time = grammar.time("S");
        let changes: [&[&str]; 6] = [
            &["set", key, "new"],
            &["del", key],
            &["expire", key, &time],
            &["persist", key],
            &["get", key],
            &["setnx", key, "1"],
        ];
        other.send(&[words(changes[grammar.rng.usize(..6)])])?;
    }
    let key = (watches || grammar.rng.bool()).then_some(key);
    let mut commands = vec![words(&["multi"])];
    (0..grammar.rng.usize(..5)).for_each(|_| commands.push(grammar.for_transaction(key)));
    commands.push(words(&[if grammar.rng.u8(..8) == 0 { "discard" } else { "exec" }]));
    pair.send(&commands)
}
