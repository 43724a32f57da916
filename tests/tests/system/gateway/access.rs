//! Passwords, and what the gateway refuses to start with.

use std::fs;

use anyhow::Result;
use farkv_tests::harness::{Gateway, Target, programs};
use kv_client::Transport;

use super::converse;
use crate::Ended;

#[test]
fn a_password_allows_what_its_file_says() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [write, read] = ["write", "read"].map(|it| folder.path().join(it).display().to_string());
    fs::write(&write, "\u{feff}old\r\n\r\nnew one\r\n").and(fs::write(&read, "reader"))?;
    let gateway = Gateway::alone(&["--password-file", &write, "--read-password-file", &read])?;
    converse(
        &mut gateway.connect()?,
        r#"GET key => -NOAUTH..
        MULTI => -NOAUTH..
        HELLO 3 => -NOAUTH..
        AUTH wrong => -WRONGPASS..
        AUTH other old => -WRONGPASS..
        AUTH "new one" => +OK
        SET key 1 => +OK
        HELLO 3 AUTH default reader => %[$server, $farkv..
        GET key => $1
        GET none => _
        SET key 2 => -NOPERM..
        DEL key => -NOPERM..
        FLUSHALL => -NOPERM..
        SCRIPT FLUSH => -NOPERM..
        EVAL "return redis.call('del', KEYS[1])" 1 key => -NOPERM..
        EVAL "return redis.call('get', KEYS[1])" 1 key => $1
        MULTI => +OK
        INCR key => -NOPERM..
        EXEC => -EXECABORT..
        RESET => +RESET
        GET key => -NOAUTH.."#,
    )?;

    let mut stranger = gateway.connect()?;
    stranger.send("*2\r\n$4\r\nAUTH\r\n$20000\r\n")?;
    assert_eq!(stranger.read()?.to_string(), "-ERR Protocol error: unauthenticated bulk length");
    let mut flooder = gateway.connect()?;
    let sent = (0..1000).take_while(|_| flooder.send("a\n".repeat(50_000)).is_ok()).count();
    assert!(sent < 1000 && std::iter::from_fn(|| flooder.read().ok()).count() < 500_000);
    let mut hasty = gateway.connect()?;
    hasty.send(format!("AUTH old\r\n*2\r\n$3\r\nDEL\r\n$20000\r\n{}\r\n", "k".repeat(20_000)))?;
    assert!(
        hasty.read()?.to_string() == "+OK"
            && hasty.read()?.to_string().contains("key is too large")
    );
    let own_node =
        Target { address: gateway.says("server")?.to_owned(), transport: Transport::Tcp };
    assert!(own_node.client().is_err_and(|it| it.to_string().contains("token")));
    Ok(())
}

#[test]
fn a_request_from_a_web_page_runs_nothing() -> Result<()> {
    let gateway = Gateway::alone(&[])?;
    let mut browser = gateway.connect()?;
    browser.send("POST / HTTP/1.1\r\nHost: localhost\r\n\r\nSET key 1\r\n")?;
    assert!(browser.is_closed());
    converse(&mut gateway.connect()?, "EXISTS key => :0")
}

#[test]
fn a_mistake_in_the_flags_is_named() -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("empty"), "\n")
        .and(fs::write(folder.path().join("one"), "secret"))?;
    for (flags, words) in [
        ("--size 8MiB --listen 0.0.0.0:0", "--password-file, or --insecure"),
        ("--size 8MiB --listen 6379", "names no host"),
        ("--size 8MiB --password-file empty", "has no password"),
        ("--size 8MiB --password-file absent", "cannot read passwords"),
        ("--size 8MiB --password-file one --read-password-file one", "also one for writing"),
        ("--size 8MiB --listen 127.0.0.1:0 --socket one", "cannot listen at \"one\""),
        ("--size 8MiB --server 127.0.0.1:1", "cannot be used with"),
        ("--snapshot saved --server 127.0.0.1:1", "cannot be used with"),
        ("--listen 127.0.0.1:0 --server ./none --timeout 100ms", "give --size"),
        ("--max-buffer 10", "at least 1MiB"),
    ] {
        Ended::of(programs::kv_gateway().args(flags.split(' ')).current_dir(&folder))
            .failed_with(words);
    }
    assert_eq!(fs::read(folder.path().join("one"))?, b"secret");
    Ok(())
}
