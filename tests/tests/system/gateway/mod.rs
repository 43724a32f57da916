//! The Redis gateway.

mod access;
mod against_valkey;
mod atomicity;
mod clients;
mod commands;
mod limits;
mod operating;
mod scripts;

use anyhow::Result;
use farkv_tests::harness::Resp;

/// Each line is a command, ` => `, and its reply. A reply that ends with `..` is only the start of one.
#[track_caller]
fn converse(resp: &mut Resp, script: &str) -> Result<()> {
    for line in script.lines().map(str::trim).filter(|it| !it.is_empty()) {
        let (command, expected) = line.rsplit_once(" => ").expect("a line has a reply");
        let reply = resp.ask(command)?;
        let is_right =
            expected.strip_suffix("..").map_or(reply == expected, |it| reply.starts_with(it));
        assert!(is_right, "{command} gave {reply}");
    }
    Ok(())
}
