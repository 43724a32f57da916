//! The `ycsb` binary as its users call it.

use std::{fs, process::Command, thread};

use kv_client::Transport;
use kv_server::{Config, Server};
use tempfile::TempDir;

const QUICK: &str = "-p recordcount=100 -p operationcount=1000";

/// A directory to run in.
struct Shell(TempDir);

struct Output {
    out: String,
    err: String,
}

impl Shell {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    #[track_caller]
    fn ycsb(&self, arguments: &str, status: i32) -> Output {
        self.ycsb_with(&[], arguments, status)
    }

    #[track_caller]
    fn ycsb_with(&self, variables: &[(&str, &str)], arguments: &str, status: i32) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ycsb"));
        command.env_clear().envs(variables.iter().copied());
        let output = command.args(arguments.split(' ')).current_dir(&self.0).output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        assert_eq!(output.status.code(), Some(status), "{arguments}\n{out}{err}");
        Output { out, err }
    }
}

impl Output {
    fn warnings(&self) -> Vec<&str> {
        self.err.lines().filter_map(|line| line.strip_prefix("warning: ")).collect()
    }

    /// The number on the report's line that starts with `measure`.
    #[track_caller]
    fn figure(&self, measure: &str) -> f64 {
        let mut lines = self.out.lines();
        let rest = lines.find_map(|line| line.strip_prefix(measure)?.strip_prefix(", "));
        rest.unwrap_or_else(|| panic!("no {measure} in\n{}", self.out)).parse().unwrap()
    }
}

#[test]
fn the_report_has_the_originals_lines() {
    let arguments = format!("run -db null -P c {QUICK} -p hdrhistogram.percentiles=50,99.9");
    let output = Shell::new().ycsb(&arguments, 0);
    let measures: Vec<_> = output.out.lines().map(|l| l.rsplit_once(", ").unwrap().0).collect();
    let expected = "[OVERALL], RunTime(ms)|[OVERALL], Throughput(ops/sec)|[OVERALL], Transport|\
        [READ], Operations|[READ], AverageLatency(us)|[READ], MinLatency(us)|\
        [READ], MaxLatency(us)|[READ], 50thPercentileLatency(us)|\
        [READ], 99.9PercentileLatency(us)|[READ], Return=OK";
    assert_eq!(measures.join("|"), expected);
}

#[test]
fn files_apply_in_order_and_flags_beat_them_all() {
    let shell = Shell::new();
    shell.write(
        "first",
        "\u{feff}recordcount=10 \r\n# As Windows saves it.\r\noperationcount=11\r\n\
         workload=com.yahoo.ycsb.workloads.CoreWorkload\r\nreadallfields=true\t\r\n",
    );
    shell.write("second", "operationcount : 12\nworkload=site.ycsb.workloads.CoreWorkload");
    for (arguments, reads) in [
        ("-P first", 11.0),
        ("-P first -P second", 12.0),
        ("-p operationcount=13 -P first -P second -threads 2 -target 1000000", 13.0),
    ] {
        let output = shell.ycsb(&format!("run null -P c {arguments}"), 0);
        assert_eq!(output.figure("[READ], Return=OK"), reads);
        assert!(!output.err.contains("warning"), "{}", output.err);
    }
}

#[test]
fn only_a_built_in_length_has_a_built_in_time_limit() {
    let shell = Shell::new();
    let limited = |arguments| shell.ycsb(arguments, 0).err.contains("for at most 5s");
    assert!(limited("run null -P c -p recordcount=1 --pipeline 64"));
    assert!(!limited("run null -P c -p recordcount=1 -p operationcount=1"));
    assert!(!limited("load null -P c -p recordcount=1"));
}

#[test]
fn an_unknown_property_gets_a_warning_with_the_nearest_known_one() {
    let output = Shell::new().ycsb(&format!("run null {QUICK} -p readportion=1"), 0);
    let warning = "warning: unknown property \"readportion\" (-p) is ignored; the nearest known \
                   one is readproportion\n";
    assert!(output.err.starts_with(warning), "{}", output.err);
}

#[test]
fn a_name_is_suggested_only_when_it_is_near_or_is_another_ports() {
    for (name, ending) in [
        ("Record_Count", "one is recordcount"),
        ("treadcount", "one is threadcount"),
        ("zipfian_const", "requestdistribution=truezipf and truezipf.skew"),
        ("warmuptime", "use --warmup"),
        ("redis.host", "is ignored"),
        ("deleteproportion", "is ignored"),
        ("histogram.buckets", "is ignored"),
        ("label", "is ignored"),
    ] {
        let output = Shell::new().ycsb(&format!("load null {QUICK} -p {name}=1"), 0);
        assert!(matches!(output.warnings()[..], [it] if it.ends_with(ending)), "{}", output.err);
    }
}

#[test]
fn files_in_the_manner_of_other_ports_run_as_the_originals_do() {
    let shell = Shell::new();
    let bytes_read = |text: &str| {
        shell.write("file", &format!("readproportion=1\nupdateproportion=0\nfieldcount=1\n{text}"));
        let output = shell.ycsb(&format!("run -P file {QUICK} --seed 1 --transport tcp"), 0);
        (output.figure("[READ], BytesPerOp").round(), output.warnings().len())
    };
    let (constant, _) = bytes_read("fieldlength=2000");
    for (text, warnings) in [
        ("fieldlength=2000\nworkload=core\nreadallfields=true", 0),
        ("fieldlength=2000\nworkload=core\nmeasurementtype=histogram\nhistogram.buckets=9", 2),
        ("fieldlength=2000\nfieldlengthminimum=2000\nfieldlengthdistribution=uniform", 0),
        ("fieldlength = 2000 # bytes\nworkload = \"core\"\nreadallfields = 1", 0),
    ] {
        let (bytes, count) = bytes_read(text);
        assert!((bytes - constant).abs() < 50.0 && count == warnings, "{text}: {bytes}, {count}");
    }
    let (uniform, warnings) = bytes_read("fieldlength=2000\nfield_len_dist=uniform");
    assert!(uniform < 0.75 * constant && warnings == 0, "{uniform} of {constant}");
}

#[test]
fn a_setting_gets_a_warning_exactly_when_it_has_no_effect() {
    let shell = Shell::new();
    for (setting, enabler) in [
        ("-p truezipf.skew=2", "-p requestdistribution=truezipf"),
        ("-p hotspotopnfraction=1", "-p requestdistribution=hotspot"),
        ("-p exponential.frac=0.5", "-p requestdistribution=exponential"),
        ("-p minfieldlength=5", "-p fieldlengthdistribution=uniform"),
        ("-p status.interval=5", "-s"),
        ("-p hdrhistogram.output.path=log", "-p hdrhistogram.fileoutput=true"),
        ("-p readallfields=false", "-p readallfields=true"),
        ("--timeout 1m", "--db farkv"),
        ("--rdma-traffic-class 106", ""),
        ("--rdma-mtu 1024 --db farkv --transport tcp", ""),
        ("--as-card --db farkv --transport tcp", ""),
        ("--etcd-user me --db farkv", ""),
        ("-p table=mine", ""),
    ] {
        let arguments = format!("run --db null -P c {QUICK} {setting}");
        let output = shell.ycsb(&arguments, 0);
        let name = setting.trim_start_matches("-p ").split([' ', '=']).next().unwrap();
        let is_right = |it: &str| it.starts_with(name) && it.contains("has no effect");
        assert!(matches!(output.warnings()[..], [it] if is_right(it)), "{}", output.err);
        if !enabler.is_empty() {
            assert_eq!(shell.ycsb(&format!("{arguments} {enabler}"), 0).warnings(), [""; 0]);
        }
    }
}

#[test]
fn farkv_server_gets_a_warning_while_the_driver_starts_its_own_node() {
    let (shell, node) = (Shell::new(), node(Transport::Tcp));
    let (address, load) = (node.address().to_string(), format!("load -P c {QUICK}"));
    let output = shell.ycsb_with(&[("FARKV_SERVER", &address)], &load, 0);
    assert!(output.warnings()[0].starts_with("FARKV_SERVER has no effect"), "{}", output.err);
    assert_eq!(kv_client::Client::connect(&address).unwrap().scan("").count(), 0);
    for (value, arguments) in [("", load.clone()), (&address, format!("{load} --server {address}"))]
    {
        assert_eq!(shell.ycsb_with(&[("FARKV_SERVER", value)], &arguments, 0).warnings(), [""; 0]);
    }
}

#[test]
fn bad_settings_are_refused_by_name() {
    let shell = Shell::new();
    shell.write("bad", "\nrecordcount=1,000\n");
    for (arguments, message) in [
        ("run -P e", "a hash index has no key order"),
        ("run", "recordcount is not set"),
        ("run -P bad", "recordcount=\"1,000\" (\"bad\" line 2): expected a whole number"),
        ("run -P absent", "cannot read -P \"absent\""),
        ("run -P a -p fieldcount", "expected NAME=VALUE"),
        ("run -P a -p readproportion=NaN", "readproportion=\"NaN\" (-p)"),
        ("run -P c -p readproportion=0", "all other proportions are 0"),
        ("run -P a -p dataintegrity=yes", "expected one of: true, false"),
        ("run -P a -p requestdistribution=\x1b", "requestdistribution=\"\\u{1b}\""),
        ("run -P a -p insertstart=99999 -p insertcount=2", "insertcount=\"2\""),
        ("run -P a -p fieldlength=1000000000", "over 1 GiB"),
        ("run -P a -p dataintegrity=true -p fieldlengthdistribution=uniform", "=constant"),
        ("run -P a -p workload=site.ycsb.workloads.TimeSeriesWorkload", "CoreWorkload"),
        ("run -P a -threads 0", "threadcount=\"0\" (-threads)"),
        ("run -P a -target -5", "target=\"-5\" (-target)"),
        ("run -P a --clients 2", "--client-index from 0 to 1"),
        ("run null -P a --clients 2 --client-index 1", "--server"),
        ("load -P a --warmup 1s", "--warmup is for `run`"),
        ("run -P a --json absent/report", "cannot write the report"),
        ("merge bad", "cannot read \"bad\" as a report"),
    ] {
        let output = shell.ycsb(arguments, 2);
        assert!(output.err.contains(message) && output.out.is_empty(), "{}", output.err);
    }
}

#[test]
fn a_failed_operation_gives_a_report_its_cause_and_exit_status_1() {
    let shell = Shell::new();
    let output = shell.ycsb(&format!("run null -P c {QUICK} -p dataintegrity=true --json r"), 1);
    assert_eq!(output.figure("[READ-FAILED], Operations"), 1000.0);
    assert!(output.err.contains("error: 1000 of 1000 operations failed. The first: READ of user"));
    assert_eq!(shell.ycsb("merge r", 1).out, output.out);
}

#[test]
fn merging_a_report_with_itself_doubles_its_counts_and_keeps_its_latencies() {
    let shell = Shell::new();
    let one = shell.ycsb(&format!("run null -P c {QUICK} --json r"), 0);
    shell.ycsb("merge r r --json sum", 0);
    let two = shell.ycsb("merge sum", 0);
    assert_eq!(two.figure("[READ], Operations"), 2000.0);
    for measure in ["Average", "Min", "Max", "50thPercentile"] {
        let measure = format!("[READ], {measure}Latency(us)");
        assert_eq!(one.figure(&measure), two.figure(&measure));
    }
}

#[test]
fn status_lines_and_histogram_logs_lose_no_operation() {
    use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};

    let shell = Shell::new();
    let arguments = format!(
        "run null -P c {QUICK} -target 500 -threads 2 -s -p status.interval=1 -p exportfile=out \
         -p hdrhistogram.fileoutput=true -p hdrhistogram.output.path=log-"
    );
    let output = shell.ycsb(&arguments, 0);
    let counts = output.err.split("[READ: Count=").skip(1);
    let counts: Vec<u64> = counts.map(|c| c.split(',').next().unwrap().parse().unwrap()).collect();
    assert_eq!(counts.iter().sum::<u64>(), 1000, "{}", output.err);
    assert!(output.out.is_empty() && shell.read("out").contains("[READ], Operations, 1000\n"));

    let log = shell.read("log-READ.hdr");
    let entries = IntervalLogIterator::new(log.as_bytes()).map(Result::unwrap);
    assert_eq!(
        entries.filter(|entry| matches!(entry, LogEntry::Interval(_))).count(),
        counts.len()
    );
}

/// The transports that need no device.
fn transports() -> impl Iterator<Item = Transport> {
    cfg!(target_os = "linux").then_some(Transport::Shm).into_iter().chain([Transport::Tcp])
}

fn node(transport: Transport) -> Server {
    Server::start(Config::new(64 << 20).listen("127.0.0.1:0").transports(&[transport])).unwrap()
}

#[test]
fn every_workload_passes_verification_against_a_node_in_another_process() {
    let shell = Shell::new();
    for transport in transports() {
        let node = node(transport);
        let common = format!(
            "--server {} --transport {transport} -p recordcount=1000 -p operationcount=4000 \
             -p dataintegrity=true -threads 2 --pipeline 8",
            node.address()
        );
        let output = shell.ycsb(&format!("load -P a {common}"), 0);
        assert_eq!(output.figure("[INSERT], Return=OK"), 1000.0);
        for letter in ["a", "b", "c", "d", "f"] {
            let output = shell.ycsb(&format!("run -P {letter} {common}"), 0);
            assert!(output.out.contains(&format!("[OVERALL], Transport, {transport}\n")));
            assert_eq!(output.figure("[VERIFY], Return=OK"), output.figure("[READ], Operations"));
            assert!(output.figure("[OVERALL], ServerCpu(ms)") >= 0.0);
            // A read that another in its batch answers costs nothing.
            assert!(output.figure("[READ], RoundTripsPerOp") > 0.5);
            assert!(output.figure("[READ], BytesPerOp") > 520.0);
        }
    }
}

#[test]
fn without_a_server_a_run_starts_a_node_and_loads_it() {
    let shell = Shell::new();
    let output = shell.ycsb(&format!("run -P c {QUICK}"), 0);
    assert_eq!(output.figure("[READ], Return=OK"), 1000.0);
    assert!(output.err.contains("transport: ") && !output.out.contains("[INSERT]"));

    let output = shell.ycsb("run -P c --size 8MiB", 2);
    assert!(output.err.contains("the load before the run failed: INSERT"), "{}", output.err);
    assert!(output.err.contains("full"), "{}", output.err);
}

#[test]
fn two_driver_processes_share_a_node_and_their_reports_merge() {
    let (shell, node) = (&Shell::new(), node(Transport::Tcp));
    for phase in ["load", "run"] {
        thread::scope(|scope| {
            for index in 0..2 {
                let arguments = format!(
                    "{phase} -P d {QUICK} --server {} --clients 2 --client-index {index} \
                     --json {phase}{index}",
                    node.address()
                );
                scope.spawn(move || shell.ycsb(&arguments, 0));
            }
        });
    }
    assert_eq!(shell.ycsb("merge load0 load1", 0).figure("[INSERT], Operations"), 100.0);
    let run = shell.ycsb("merge run0 run1", 0);
    assert_eq!(run.figure("[READ], Operations") + run.figure("[INSERT], Operations"), 2000.0);
    assert!(shell.ycsb("merge run0", 2).err.contains("client 1 of 2 is missing"));
    assert!(shell.ycsb("merge run0 load1", 2).err.contains("phase"));
}

#[test]
fn a_sample_counts_every_operation_and_times_only_its_share() {
    let shell = Shell::new();
    for (pipeline, timed) in [(1, 100.0), (25, 100.0), (40, 120.0)] {
        let output =
            shell.ycsb(&format!("run null -P c {QUICK} --sample 10 --pipeline {pipeline}"), 0);
        assert_eq!(output.figure("[READ], Return=OK"), 1000.0);
        assert_eq!(output.figure("[READ], Operations"), timed);
    }
    for other in ["-P a", "-P f -p fieldcount=1", "-P c -target 9", "-P c -p dataintegrity=true"] {
        assert!(shell.ycsb(&format!("run null {other} --sample 2"), 2).err.contains("--sample"));
    }
}

#[test]
fn a_series_keeps_one_store_and_ends_at_a_bad_line_or_a_failure() {
    let shell = Shell::new();
    for (lines, reports, status, cause) in [
        ("load\n\nrun -threads 2\nrun -P a\n", 3, 0, ""),
        ("run\nload\n", 1, 1, "no such record"),
        ("load\nscan\nrun\n", 1, 2, "line 2"),
    ] {
        shell.write("lines", lines);
        let output = Command::new(env!("CARGO_BIN_EXE_ycsb"))
            .args(format!("series -P c {QUICK}").split(' '))
            .stdin(fs::File::open(shell.0.path().join("lines")).unwrap())
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
        let printed =
            serde_json::Deserializer::from_slice(&output.stdout).into_iter::<ycsb::Report>();
        assert_eq!(printed.map(Result::unwrap).count(), reports);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn shm_uses_the_address_cache_only_when_driven_as_a_card() {
    for (flag, expected) in [("", 2.0), (" --as-card", 1.0)] {
        let output = Shell::new().ycsb(&format!("run -P c {QUICK} --transport shm{flag}"), 0);
        assert_eq!(output.figure("[READ], RoundTripsPerOp").round(), expected);
    }
}
