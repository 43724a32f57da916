//! Values of 32 MiB: against `memcpy` on `shm`, redis-py from Python, and perftest on `rdma`.

use std::{
    cell::RefCell,
    hint::black_box,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use kv_client::{Client, Options, Registered, Transport};

use super::names::*;
use crate::{
    lab::{Lab, Server, Subject},
    raw::{Case, Raw, Run, run},
};

pub const VALUE_BYTES: usize = 32 << 20;
/// So many values that they do not stay in the CPU's cache.
const VALUES: usize = 8;
const NODE_BYTES: u64 = 1 << 30;

pub fn case(work: &str) -> Case {
    Case::new(work, "", 1).at(VALUE_BYTES as u64)
}

/// Does each of some values once, and then as many as a run has time for.
fn repeat(values: usize, time: Duration, mut one: impl FnMut(usize) -> Result<()>) -> Result<Run> {
    (0..values).try_for_each(&mut one)?;
    let (began, mut operations) = (Instant::now(), 0);
    while began.elapsed() < time {
        one(operations % values)?;
        operations += 1;
    }
    Ok(run([("operations", operations as f64), ("seconds", began.elapsed().as_secs_f64())]))
}

/// A client that gets into, and puts from, one registered buffer.
pub struct Mover {
    client: Client,
    buffer: RefCell<Registered>,
    values: usize,
    run_time: Duration,
}

impl Mover {
    pub fn new(lab: &Lab, node: &Server, transport: Transport, values: usize) -> Result<Self> {
        let options = Options::default().transport(transport).timeout(Duration::from_secs(120));
        let client = Client::connect_with(&node.address, options)?;
        let mut buffer = client.register(vec![0; VALUE_BYTES])?;
        fastrand::fill(&mut buffer);
        (0..values).try_for_each(|key| client.put(key.to_string(), &buffer).map(drop))?;
        Ok(Self { client, buffer: buffer.into(), values, run_time: lab.run_time })
    }
}

impl Subject for Mover {
    fn measure(&self, case: &Case) -> Result<Run> {
        let buffer = &mut **self.buffer.borrow_mut();
        repeat(self.values, self.run_time, |key| {
            if case.work == "PUT" {
                return Ok(self.client.put(key.to_string(), &*buffer).map(drop)?);
            }
            let found = self.client.get_into_slices(key.to_string(), &mut [buffer])?;
            found.filter(|it| it.0 == VALUE_BYTES).map(drop).context("a value is missing")
        })
    }
}

pub fn shm(lab: &Lab, raw: &mut Raw) -> Result<()> {
    raw.records = VALUES as u64;
    let node = lab.node(NODE_BYTES, "--transport shm")?;
    let farkv = Mover::new(lab, &node, Transport::Shm, VALUES)?;
    // Like the store, it copies between one ordinary buffer and many places on the node's pages.
    let (region, buffer) = (RefCell::new(huge_pages()?), RefCell::new(vec![1u8; VALUE_BYTES]));
    let memcpy = |case: &Case| {
        let (region, buffer) = (&mut *region.borrow_mut(), &mut *buffer.borrow_mut());
        repeat(VALUES, lab.run_time, |index| {
            let place = &mut region[index * VALUE_BYTES..][..VALUE_BYTES];
            match case.work.as_str() {
                "PUT" => black_box(place).copy_from_slice(buffer),
                _ => black_box(&mut *buffer).copy_from_slice(place),
            }
            Ok(())
        })
    };
    lab.alternate(raw, &["GET", "PUT"].map(case), &[(FARKV, &farkv), (MEMCPY, &memcpy)])
}

fn huge_pages() -> Result<memmap2::MmapMut> {
    let mut memory = memmap2::MmapMut::map_anon(VALUES * VALUE_BYTES)?;
    #[cfg(target_os = "linux")]
    memory.advise(memmap2::Advice::HugePage)?;
    memory.fill(1);
    Ok(memory)
}

pub fn python(lab: &Lab, raw: &mut Raw) -> Result<()> {
    raw.records = VALUES as u64;
    let (node, valkey) = (lab.node(NODE_BYTES, "--transport shm")?, lab.valkey("unix")?);
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../python/benchmark.py");
    let once = |server: &Server, case: &Case| {
        let mut command = Command::new(&lab.arguments.python);
        // With -P, the package is the installed wheel and not the source beside the script.
        command.arg("-P").arg(&script).args([server.db, &server.address, &case.work]);
        let output = command
            .args([case.level.to_string(), lab.run_time.as_secs_f64().to_string()])
            .output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice(&output.stdout)?)
    };
    let (farkv, redis) = (|case: &Case| once(&node, case), |case: &Case| once(&valkey, case));
    lab.alternate(
        raw,
        &["GET", "GET into", "PUT"].map(case),
        &[(FARKV, &farkv), (REDIS_PY, &redis)],
    )
}
