//! What `kv doctor --server` measures and reports.

use std::fs;

use anyhow::Result;
use farkv_tests::harness::{Node, programs};
use kv_client::Transport;

use crate::{Ended, MIB};

over!([shm, tcp, rdma]: a_reader_gets_a_whole_report_from_an_empty_store);

fn a_reader_gets_a_whole_report_from_an_empty_store(transport: Transport) -> Result<()> {
    let token = tempfile::NamedTempFile::new()?;
    fs::write(&token, "the-token-of-the-readers")?;
    let token = &*token.path().to_string_lossy();
    let node = Node::flagged(&["--read-token-file", token], transport, 4 * MIB)?;
    let flags = ["--server", &node.target.address, "--token-file", token, "--timeout", "1m"];
    let report = Ended::of(programs::named("kv").arg("doctor").args(flags));
    let text = report.text();
    assert_eq!(report.status, Some(0), "{text}");
    let line = |subject: &str| {
        let found = text.lines().find_map(|it| it.strip_prefix(&format!("ok   {subject:<12}")));
        found.unwrap_or_else(|| panic!("no line on {subject} in {text}"))
    };

    let version = env!("CARGO_PKG_VERSION");
    assert!(line("version").starts_with(&format!("kv {version} on ")), "{text}");
    assert!(
        line("version").ends_with(programs::shell("uname -r")?.trim())
            || cfg!(not(target_os = "linux"))
    );
    assert!(line("node").starts_with(&format!("version {version}, serving {transport}")), "{text}");
    assert!(line("auto").starts_with(&format!("takes {transport}: ")), "{text}");
    let figures = line(transport.name());
    let rate = figures.split_once("large READs move ").and_then(|it| it.1.split(' ').next());
    assert!(rate.unwrap_or("none").parse::<f64>()? > 0.0, "{text}");
    assert_eq!(figures.contains("(over "), transport == Transport::Rdma, "{text}");
    assert_eq!(figures.contains("emulated"), figures.contains("(over rxe"), "{text}");
    Ok(())
}
