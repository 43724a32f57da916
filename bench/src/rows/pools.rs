//! Batches of large values on full caches. `python/pools.py` starts the stores, and measures them.

use std::{path::Path, process::Command};

use anyhow::{Result, ensure};

use crate::{
    lab::{Lab, ROUNDS, sibling},
    raw::{Case, Raw, Run},
};

pub const EACH_READ: &str = "PUT, each read";
pub const ONE_BATCH_READ: &str = "PUT, one batch read";
pub const PRESENCE: &str = "presence";

pub fn label(case: &Case) -> String {
    format!("{}, {} of {} KiB", case.work, case.pipeline, case.level >> 10)
}

pub fn measure(lab: &Lab, raw: &mut Raw) -> Result<()> {
    raw.records = 0;
    let mut command = Command::new("unshare");
    // Its processes end with its namespace of process ids.
    command.args(["--net", "--pid", "--kill-child", "--mount-proc", "--map-root-user"]);
    command.args(["sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]);
    command.arg(&lab.arguments.python).arg("-P");
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../python/pools.py"));
    command.arg(sibling("kv-server")?);
    let output =
        command.args([ROUNDS.to_string(), lab.run_time.as_secs_f64().to_string()]).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    for line in serde_json::Deserializer::from_slice(&output.stdout).into_iter() {
        let (subject, case, run): (String, Case, Run) = line?;
        raw.add(&subject, &case, run);
    }
    Ok(())
}
