//! The Redis gateway on `shm`, against Valkey, under `valkey-benchmark`.

use std::{path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use super::names::*;
use crate::{
    lab::{Lab, Server},
    raw::{Case, Raw, Run, run},
};

pub const PIPELINES: [u16; 2] = [1, 32];

fn benchmark(lab: &Lab, server: &Server, case: &Case, keys: u64, flags: &str) -> Result<f64> {
    let (address, test, pipeline) = (server.socket_address()?, &case.work, case.pipeline);
    let flags = format!(
        "-p {} -t {test} -P {pipeline} -r {keys} -d 100 -c 50 --csv {flags}",
        address.port()
    );
    let program = Path::new(&lab.arguments.valkey).with_file_name("valkey-benchmark");
    let output = Command::new(program).args(flags.split_whitespace()).output()?;
    let [text, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    ensure!(output.status.success() && errors.is_empty(), "valkey-benchmark failed: {errors}");
    let rate =
        text.lines().nth(1).and_then(|it| it.split(',').nth(1)?.trim_matches('"').parse().ok());
    rate.with_context(|| format!("valkey-benchmark printed {text:?}"))
}

pub fn measure(lab: &Lab, raw: &mut Raw) -> Result<()> {
    let keys = lab.data.records / 4;
    raw.records = keys;
    let node = lab.node((keys * 300).max(64 << 20), "--transport shm")?;
    let (gateway, valkey) = (lab.gateway(&node)?, lab.valkey("tcp")?);
    for server in [&gateway, &valkey] {
        // The log wraps, so that cleaning is part of each SET.
        benchmark(
            lab,
            server,
            &Case::new("SET", "", 32),
            keys,
            &format!("-n {} --sequential", 3 * keys),
        )?;
        ensure!(server.ask("DBSIZE")? == format!(":{keys}"), "keys are missing");
    }
    let once = |server: &Server, case: &Case| -> Result<Run> {
        let operations =
            (lab.run_time.as_secs_f64() * if case.pipeline == 1 { 4e5 } else { 4e6 }).round();
        let rate = benchmark(lab, server, case, keys, &format!("-n {operations}"))?;
        Ok(run([("operations", operations), ("seconds", operations / rate)]))
    };
    let (ours, theirs) = (|case: &Case| once(&gateway, case), |case: &Case| once(&valkey, case));
    lab.alternate(
        raw,
        &Case::all(&["GET", "SET"], &KEYS[..1], &PIPELINES),
        &[(FARKV, &ours), (VALKEY, &theirs)],
    )
}
