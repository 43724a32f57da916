//! The instructions of each GET and PUT, as `scripts/instructions` counts them.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    lab::Lab,
    raw::{Case, Raw, run},
};

/// The subjects, as that script names them.
pub const LANES: [&str; 2] = ["shm", "instant"];
const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/instructions");

pub fn measure(_: &Lab, raw: &mut Raw) -> Result<()> {
    let output = Command::new(SCRIPT).stderr(Stdio::inherit()).output().context(SCRIPT)?;
    ensure!(output.status.success(), "{SCRIPT} ended with {}", output.status);
    (raw.records, raw.run_seconds) = (0, 0.0);
    for line in str::from_utf8(&output.stdout)?.lines().skip(1) {
        let [lane, work, value_bytes, batch, count] = Vec::from_iter(line.split('\t'))[..] else {
            bail!("{SCRIPT} printed {line:?}, which is no count");
        };
        let case = Case::new(work, "", batch.parse()?).at(value_bytes.parse()?);
        raw.add(lane, &case, run([("instructions", count.parse()?)]));
    }
    Ok(())
}
