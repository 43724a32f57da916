//! Counts the instructions of each GET and PUT. It runs itself under callgrind, and prints a line
//! for each case. `scripts/instructions` builds it, against this tree or against any commit.

mod cases;

use std::{env, fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

/// The argument with which this program makes the calls.
const UNDER_CALLGRIND: &str = "--under-callgrind";

fn main() -> Result<()> {
    if env::args().any(|it| it == UNDER_CALLGRIND) {
        return cases::run_all();
    }
    let folder = tempfile::tempdir()?;
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--callgrind-out-file=dump"])
        // Collection is toggled for each thread, so the node and the cleaner are not counted.
        .args(["--toggle-collect", "--dump-after"].map(|it| format!("{it}={}", cases::COUNTED)))
        .arg(env::current_exe()?)
        .arg(UNDER_CALLGRIND)
        .current_dir(&folder)
        .status()
        .context("cannot start valgrind; install it, or run scripts/instructions")?;
    ensure!(status.success(), "the calls failed under callgrind, with {status}");

    println!("lane\tcall\tbytes\tbatch\tinstructions");
    for (number, case) in (1..).zip(cases::all()) {
        let total = instructions(&folder.path().join(format!("dump.{number}")))?;
        println!("{case}\t{:.1}", total as f64 / cases::KEYS as f64);
    }
    Ok(())
}

fn instructions(dump: &Path) -> Result<u64> {
    let text = fs::read_to_string(dump)
        .with_context(|| format!("callgrind did not find {} in this build", cases::COUNTED))?;
    let total = text.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok());
    total.filter(|&it| it > 0).with_context(|| format!("{dump:?} has no count"))
}
