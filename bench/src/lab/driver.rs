//! A `ycsb series` process: one store or client that stays open for many runs.

use std::{
    cell::RefCell,
    fs::File,
    io::{BufRead, BufReader, Read, Seek, Write},
    process::{ChildStdout, Command, Stdio},
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use ycsb::Report;

use super::{
    data::Data,
    process::{Process, sibling},
    rounds::{Lab, Subject},
    servers::Server,
};
use crate::{
    machine,
    raw::{Case, Run, run},
};

/// The driver times one batch in every so many calls, whatever the store.
const SAMPLE: u16 = 128;
const WRAP_LIMIT: Duration = Duration::from_secs(120);

pub struct Driver {
    pipes: RefCell<(Process, BufReader<ChildStdout>)>,
    errors: File,
    run_time: Duration,
    pub data: Data,
    /// After the process, so that it stops last.
    server: Option<Rc<Server>>,
}

impl Lab<'_> {
    /// A store in the driver's own process, loaded.
    pub fn embedded(&self, db: &str, data: Data) -> Result<Driver> {
        let size = data.node_bytes(50).to_string();
        self.driver(&["--db", db, "--size", &size], None, data)?.loaded()
    }

    /// A client of a server.
    pub fn client(&self, server: &Rc<Server>, flags: &str, data: Data) -> Result<Driver> {
        let mut words = vec!["--db", server.db, "--server", &server.address, "--timeout", "30s"];
        words.extend(flags.split_whitespace());
        self.driver(&words, Some(server.clone()), data)
    }

    /// A client of the cluster at an address.
    pub fn cluster_client(&self, address: &str, flags: &str, data: Data) -> Result<Driver> {
        let words =
            ["--server", address, "--timeout", "30s"].into_iter().chain(flags.split_whitespace());
        self.driver(&words.collect::<Vec<_>>(), None, data)
    }

    /// The `shm` client of a new node, which it has filled to this percentage.
    pub fn shm(&self, data: Data, percent_full: u64) -> Result<Driver> {
        let node = self.node(data.node_bytes(percent_full), "--transport shm,tcp")?;
        self.client(&node, "--transport shm", data)?.loaded()
    }

    fn driver(&self, flags: &[&str], server: Option<Rc<Server>>, data: Data) -> Result<Driver> {
        self.check()?;
        let Data { records, value_bytes } = data;
        let shape =
            format!("-p recordcount={records} -p fieldcount=1 -p fieldlength={value_bytes}");
        let errors = tempfile::tempfile()?;
        let mut command = Command::new(sibling("ycsb")?);
        command.arg("series").args(flags).args(shape.split(' '));
        if !flags.contains(&"--server") {
            // A peer's heap gets the huge pages that a node's region has.
            command.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1:glibc.malloc.arena_max=1");
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors.try_clone()?);
        let mut process = Process::start(&mut command)?;
        let reports = BufReader::new(process.0.stdout.take().expect("it is piped"));
        let pipes = RefCell::new((process, reports));
        Ok(Driver { pipes, errors, run_time: self.run_time, data, server })
    }
}

impl Driver {
    pub fn server(&self) -> &Rc<Server> {
        self.server.as_ref().expect("only the client of a server is asked for it")
    }

    pub fn loaded(self) -> Result<Self> {
        self.perform("load --pipeline 32").context("cannot load the records")?;
        Ok(self)
    }

    /// Reads every key once, which fills an address cache.
    pub fn warmed(self) -> Result<Self> {
        self.once_each("GET")
    }

    /// Does some work on every key once.
    pub fn once_each(self, work: &str) -> Result<Self> {
        self.perform(&Self::counted(&Case::new(work, "sequential", 64), self.data.records))?;
        Ok(self)
    }

    /// Overwrites these keys until the node has had as many segments cleaned as it has.
    ///
    /// Blocks are reused with no cleaning, so a store of large values is done after four times its size.
    pub fn wrapped(self, keys: &str) -> Result<Self> {
        let (began, case, mut written) = (Instant::now(), Case::new("PUT", keys, 32), 0.0);
        let has_wrapped = |node: kv_client::NodeStats, written: f64| {
            let has_reused_blocks =
                node.large_bytes > 0 && written >= 4.0 * node.region_bytes as f64;
            node.cleaned_segments >= node.segments || has_reused_blocks
        };
        while !has_wrapped(self.server().node_stats()?, written) {
            ensure!(began.elapsed() < WRAP_LIMIT, "the log has not wrapped after {WRAP_LIMIT:?}");
            let report = self.perform(&format!("{} -p maxexecutiontime=0.1", line(&case)))?;
            written += counts(&report)["operations"] * self.data.value_bytes as f64;
        }
        Ok(self)
    }

    /// The line for a run of the usual length, with no warm-up.
    pub fn timed(&self, case: &Case) -> String {
        format!("{} -p maxexecutiontime={}", line(case), self.run_time.as_secs_f64())
    }

    /// The line for a run of so many operations, with no warm-up.
    pub fn counted(case: &Case, operations: u64) -> String {
        format!("{} -p operationcount={operations}", line(case))
    }

    /// The line for the usual run.
    pub fn usual(&self, case: &Case) -> String {
        let warmup = self.run_time.as_secs_f64() / 5.0;
        format!("{} --warmup {warmup} --sample {}", self.timed(case), SAMPLE / case.pipeline)
    }

    pub fn perform(&self, line: &str) -> Result<Report> {
        self.send(line)?;
        self.receive()
    }

    /// Does a line, and returns what it counted with its report.
    pub fn count(&self, line: &str) -> Result<(Run, Report)> {
        let node = self.server.as_ref().filter(|server| server.db == "farkv");
        let cleaned =
            || node.map(|node| node.node_stats().map(|it| it.cleaned_segments)).transpose();
        let before = cleaned()?;
        let report = self.perform(line)?;
        let mut run = counts(&report);
        if let Some((after, before)) = cleaned()?.zip(before) {
            run.insert("cleaned_segments".into(), (after - before) as f64);
        }
        Ok((run, report))
    }

    /// Has several drivers do a case at once. The run is their sum, but for its mean length.
    pub fn together(drivers: &[&Self], case: &Case) -> Result<Run> {
        Self::each_does(drivers, &drivers[0].usual(case))
    }

    /// Likewise for a line.
    pub fn each_does(drivers: &[&Self], line: &str) -> Result<Run> {
        drivers.iter().try_for_each(|driver| driver.send(line))?;
        let mut sum = Run::new();
        for driver in drivers {
            for (name, figure) in counts(&driver.receive()?) {
                let is_shared = name == "seconds" || name == "server_cpu_seconds";
                let share = if is_shared { drivers.len() as f64 } else { 1.0 };
                *sum.entry(name).or_default() += figure / share;
            }
        }
        Ok(sum)
    }

    /// The private memory that its process has touched.
    pub fn resident_bytes(&self) -> Result<f64> {
        machine::resident_bytes(self.pipes.borrow().0.0.id()).context("cannot read its memory")
    }

    fn send(&self, line: &str) -> Result<()> {
        let mut pipes = self.pipes.borrow_mut();
        let input = pipes.0.0.stdin.as_mut().expect("it is piped");
        writeln!(input, "{line}").or_else(|_| self.ended())
    }

    fn receive(&self) -> Result<Report> {
        let mut line = String::new();
        if self.pipes.borrow_mut().1.read_line(&mut line)? == 0 {
            return self.ended();
        }
        let report: Report = serde_json::from_str(&line)?;
        report.problem().map_or(Ok(report), |problem| bail!(problem))
    }

    fn ended<T>(&self) -> Result<T> {
        let (mut errors, mut text) = (&self.errors, String::new());
        errors.rewind()?;
        errors.read_to_string(&mut text)?;
        bail!("the driver ended: {}", text.trim())
    }
}

impl Subject for Driver {
    fn measure(&self, case: &Case) -> Result<Run> {
        Ok(self.count(&self.usual(case))?.0)
    }
}

/// A run of a case that has no end yet.
fn line(Case { work, keys, pipeline, .. }: &Case) -> String {
    let [read, update, insert] = match work.as_str() {
        "GET" | "C" => [100, 0, 0],
        "PUT" => [0, 100, 0],
        "A" => [50, 50, 0],
        "B" => [95, 5, 0],
        "growth" => [50, 48, 2],
        other => unreachable!("no workload is called {other}"),
    };
    format!(
        "run -p readproportion={read} -p updateproportion={update} -p insertproportion={insert} \
         -p requestdistribution={keys} --pipeline {pipeline}"
    )
}

fn counts(report: &Report) -> Run {
    let mut run = run([
        ("operations", report.operations as f64),
        ("seconds", report.run_time_ms / 1e3),
        ("driver_cpu_seconds", report.driver_cpu_ms / 1e3),
    ]);
    run.extend(report.server_cpu_ms.map(|ms| ("server_cpu_seconds".into(), ms / 1e3)));
    let costs = report.sections.values().filter_map(|section| section.cost);
    for cost in costs {
        *run.entry("round_trips".into()).or_default() += cost.round_trips as f64;
        *run.entry("verbs".into()).or_default() += cost.verbs as f64;
        *run.entry("bytes".into()).or_default() += cost.bytes as f64;
    }
    if let Some(cost) = report.cleaning.filter(|it| it.verbs > 0) {
        run.extend([
            ("cleaning_verbs".into(), cost.verbs as f64),
            ("cleaning_bytes".into(), cost.bytes as f64),
        ]);
    }
    run
}
