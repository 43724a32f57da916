//! Dumping and restoring a store, beside Valkey's saving and loading.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use kv_client::Client;

use super::names::*;
use crate::{
    lab::{Data, Lab, Process, Server, sibling},
    machine,
    raw::{Case, Raw, Run, run},
};

const GLANCE: Duration = Duration::from_millis(10);

pub fn measure(lab: &Lab, raw: &mut Raw) -> Result<()> {
    let (data, folder) =
        (Data { records: lab.data.records / 2 * 5, ..lab.data }, tempfile::tempdir()?);
    raw.records = data.records;
    let [ours, theirs] = ["farkv.snap", "dump.rdb"].map(|name| folder.path().join(name));
    let flags = ["--rdbcompression", "no", "--dir", &folder.path().to_string_lossy()];
    let (node, valkey) =
        (lab.shm(data, 75)?, lab.client(&lab.valkey_with("tcp", &flags)?, "", data)?.loaded()?);
    let counted = |began: Instant, file: &Path| {
        let (seconds, bytes) = (began.elapsed().as_secs_f64(), fs::metadata(file)?.len() as f64);
        anyhow::Ok(run([
            ("operations", data.records as f64),
            ("seconds", seconds),
            ("file_bytes", bytes),
        ]))
    };
    let kv = |command: &str, server: &Server| -> Result<Run> {
        let (began, mut kv, mut memory) = (Instant::now(), Command::new(sibling("kv")?), 0f64);
        let mut kv = Process::start(
            kv.args([command, "--server", &server.address]).arg(&ours).stderr(Stdio::null()),
        )?;
        while kv.0.try_wait()?.is_none() {
            memory = memory.max(machine::resident_bytes(kv.0.id()).unwrap_or(0.0));
            thread::sleep(GLANCE);
        }
        ensure!(kv.0.wait()?.success(), "kv {command} failed");
        Ok(counted(began, &ours)?.into_iter().chain(run([("memory_bytes", memory)])).collect())
    };
    let farkv = |case: &Case| {
        if case.work == "save" {
            return kv("dump", node.server());
        }
        let empty = lab.node(data.node_bytes(75), "--transport shm")?;
        let run = kv("restore", &empty)?;
        ensure!(Client::connect(&empty.address)?.stats()?.keys == data.records, "keys are missing");
        Ok(run)
    };
    let peer = |case: &Case| {
        let began = Instant::now();
        if case.work == "save" {
            ensure!(valkey.server().ask("SAVE")? == "+OK", "it did not save");
            return counted(began, &theirs);
        }
        let loading = lab.valkey_with("tcp", &flags)?;
        while loading.ask("DBSIZE")?.starts_with("-LOADING") {
            thread::sleep(GLANCE);
        }
        ensure!(loading.ask("DBSIZE")? == format!(":{}", data.records), "keys are missing");
        counted(began, &theirs)
    };
    lab.alternate(
        raw,
        &["save", "load"].map(|it| Case::new(it, "", 1)),
        &[(FARKV, &farkv), (VALKEY, &peer)],
    )
}
