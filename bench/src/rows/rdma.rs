//! RDMA: the client against a bare loop that posts the same work requests, and against perftest.

use std::{
    cell::RefCell,
    env, fs,
    path::Path,
    pin::pin,
    process::{Command, Stdio},
    task::{Context as TaskContext, Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use fabric::{AnyLane, Batch, Connector, Deadline, Lane, Transport};
use layouts::{
    Address, Geometry, SegmentId,
    control::{Opening, Welcome},
};

use super::{large, names::*, trips};
use crate::{
    lab::{Data, Lab, Process, Server, Subject, free_port},
    machine,
    raw::{Case, Raw, Run, run},
};

const PATIENCE: Duration = Duration::from_secs(30);
/// The longest that a large value is moved in.
const BANDWIDTH_MESSAGE_BYTES: u32 = 1 << 20;

/// Has this program measure the row in a Soft-RoCE guest, which can write only its current folder.
pub fn in_guest(lab: &Lab) -> Result<()> {
    ensure!(!lab.arguments.in_guest, "the guest has no active RDMA device");
    let mut command =
        Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/rdma-vm"));
    command.arg(env::current_exe()?).args(["--in-guest", "--only", "rdma", "--results", "."]);
    command.args(lab.arguments.quick.then_some("--quick")).current_dir(lab.results);
    let status = command.status().context("cannot run scripts/rdma-vm")?;
    ensure!(status.success(), "the guest ended with {status}");
    Ok(())
}

pub fn measure(lab: &Lab, raw: &mut Raw) -> Result<()> {
    let device = machine::rdma_device().context("there is no active RDMA device")?;
    let data = if device.is_emulated { lab.data.part(40) } else { lab.data };
    (raw.emulated, raw.records) = (device.is_emulated, data.records);
    raw.machine += &format!(", RDMA device {}", device.name);

    // Emulated, a client can go without a processor for long.
    let (bytes, flags) = (data.node_bytes(25).max(32 << 20), "--transport rdma --lease 1h");
    let node = lab.node(bytes, flags)?;
    let farkv = lab.client(&node, &format!("--transport rdma {}", data.warm_cache()), data)?;
    let farkv = farkv.loaded()?.once_each("PUT")?;
    // It writes anywhere, so it has a node of its own.
    let bare_node = lab.node(bytes, flags)?;
    let bare = BareLoop::new(&bare_node, data, lab.run_time)?;
    let read_latency = |_: &Case| perftest("ib_read_lat", &device.name, data.record_bytes());
    let subjects: [(_, &dyn Subject); 3] =
        [(FARKV, &farkv), (BARE, &bare), (READ_LATENCY, &read_latency)];
    for (work, pipeline, count) in [("GET", 1, 3), ("GET", 32, 2), ("PUT", 1, 2), ("PUT", 32, 2)] {
        lab.alternate(raw, &Case::all(&[work], &KEYS, &[pipeline]), &subjects[..count])?;
    }

    let tools = ["ib_read_lat", "ib_atomic_lat"].map(|tool| Case::new(tool, "", 1));
    lab.alternate(
        raw,
        &tools,
        &[(PERFTEST, &|case: &Case| perftest(&case.work, &device.name, data.record_bytes()))],
    )?;
    trips::measure(lab, raw, &node, Transport::Rdma)?;

    let node = lab.node(if device.is_emulated { 256 << 20 } else { 1 << 30 }, flags)?;
    let mover = large::Mover::new(lab, &node, Transport::Rdma, 1)?;
    let bandwidth = |case: &Case| {
        let tool = if case.work == "GET" { "ib_read_bw" } else { "ib_write_bw" };
        self::perftest(tool, &device.name, BANDWIDTH_MESSAGE_BYTES)
    };
    lab.alternate(
        raw,
        &["GET", "PUT"].map(large::case),
        &[(LARGE, &mover), (BANDWIDTH, &bandwidth)],
    )
}

/// Posts what a cached GET or PUT does, at uniformly random addresses, and looks at no result.
struct BareLoop {
    lane: RefCell<(AnyLane, Batch)>,
    _session: fabric::control::Stream,
    /// The slots, then the records.
    start: Address,
    data: Data,
    run_time: Duration,
}

impl BareLoop {
    fn new(node: &Server, data: Data, run_time: Duration) -> Result<Self> {
        let (address, deadline) = (&node.socket_address()?.into(), &mut Deadline::after(PATIENCE));
        let (_session, welcome): (_, Welcome) =
            fabric::control::open(address, &Opening::Session, deadline)?;
        let geometry = Geometry::new(welcome.admission.shape)?;
        let connector = Connector::new(
            address,
            &welcome,
            geometry,
            Transport::Rdma,
            &Default::default(),
            deadline,
        )?;
        let lane = RefCell::new((connector.open(deadline)?, Batch::default()));
        Ok(Self { lane, _session, start: geometry.segment_start(SegmentId(0)), data, run_time })
    }

    fn run_for(&self, case: &Case, time: Duration) -> Result<Run> {
        let (lane, batch) = &mut *self.lane.borrow_mut();
        let (records, bytes, reads) =
            (self.data.records, self.data.record_bytes(), case.work == "GET");
        let first_record = self.start.0 + (records * 8).next_multiple_of(16);
        let (began, mut rng, mut operations) = (Instant::now(), fastrand::Rng::new(), 0);
        while began.elapsed() < time {
            for _ in 0..16 {
                batch.clear();
                for _ in 0..case.pipeline {
                    let number = rng.u64(..records);
                    let slot = Address(self.start.0 + number * 8);
                    // Like a log, it writes one record after another.
                    let place = if reads { number } else { operations % records };
                    let record = Address(first_record + place * u64::from(bytes));
                    if reads {
                        batch.read(record, bytes);
                    } else {
                        batch.append(record, bytes);
                        for old in [number, rng.u64(..records)] {
                            batch.mark(Address(first_record + old * u64::from(bytes)), 1);
                        }
                        batch.cas(slot, 0, 0);
                    }
                    operations += 1;
                }
                let deadline = &mut Deadline::after(PATIENCE);
                match pin!(lane.run(batch, deadline))
                    .poll(&mut TaskContext::from_waker(Waker::noop()))
                {
                    Poll::Ready(result) => result?,
                    Poll::Pending => unreachable!("a real lane waits inside the call"),
                }
            }
        }
        Ok(run([("operations", operations as f64), ("seconds", began.elapsed().as_secs_f64())]))
    }
}

impl Subject for BareLoop {
    fn measure(&self, case: &Case) -> Result<Run> {
        self.run_for(case, self.run_time / 5)?;
        self.run_for(case, self.run_time)
    }
}

/// The typical latency that a tool of perftest finds between two processes on this host, or the
/// large values that its mean bandwidth moves in a second.
fn perftest(tool: &str, device: &str, bytes: u32) -> Result<Run> {
    let port = free_port()?;
    let command = || {
        let mut command = Command::new(tool);
        command.args(format!("-F -d {device} -p {port} --source_ip 127.0.0.1").split(' '));
        match tool {
            "ib_atomic_lat" => command.args(["-n", "1000", "-A", "CMP_AND_SWAP"]),
            "ib_read_lat" => command.args(["-n", "1000", "-s", &bytes.to_string()]),
            _ => command.args(["-n", "128", "-s", &bytes.to_string()]),
        };
        command
    };
    let mut server = Process::start(command().stdout(Stdio::null()).stderr(Stdio::null()))?;
    // It serves one connection, so trying one is no way to see that it listens.
    let (began, listening) = (Instant::now(), format!(":{port:04X} 00000000:0000 0A"));
    while !fs::read_to_string("/proc/net/tcp")?.contains(&listening) {
        ensure!(
            server.0.try_wait()?.is_none() && began.elapsed() < PATIENCE,
            "{tool} did not start; run `{tool} -d {device}` to see why"
        );
        thread::sleep(Duration::from_millis(20));
    }
    let output = command().arg("127.0.0.1").output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    // Under the heading: bytes, iterations, and then least, most and typical, or peak and mean.
    let (figures, is_latency) =
        (text.lines().skip_while(|line| !line.contains("#bytes")).nth(1), tool.ends_with("_lat"));
    match figures
        .and_then(|line| line.split_whitespace().nth(if is_latency { 4 } else { 3 })?.parse().ok())
    {
        Some(typical) if is_latency => Ok(run([("typical_us", typical)])),
        Some(mebibytes) => Ok(run([
            ("operations", mebibytes / (large::VALUE_BYTES >> 20) as f64),
            ("seconds", 1.0),
        ])),
        None => bail!("{tool} gave no figure: {text}{}", String::from_utf8_lossy(&output.stderr)),
    }
}
