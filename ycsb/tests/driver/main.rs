//! What the driver sends to a store, and what it reports of the replies.

mod store;

use std::{sync::atomic::Ordering, thread, time::Duration};

use store::TestStore;
use ycsb::{Latencies, Phase, Report};

const SMALL: &str = "-p recordcount=200 -p operationcount=4000 -p fieldcount=4 -p fieldlength=12";

fn returned(report: &Report, section: &str, status: &str) -> u64 {
    report.sections.get(section).and_then(|s| s.returns.get(status)).copied().unwrap_or(0)
}

fn ok(report: &Report, section: &str) -> u64 {
    returned(report, section, "OK")
}

fn latency<'a>(report: &'a Report, section: &str) -> &'a Latencies {
    report.sections[section].latency.as_ref().unwrap()
}

#[test]
fn each_core_workload_passes_verification_in_its_proportions() {
    for (letter, section, share) in [
        ("a", "UPDATE", 0.5),
        ("b", "UPDATE", 0.05),
        ("c", "READ", 1.0),
        ("d", "INSERT", 0.05),
        ("f", "READ-MODIFY-WRITE", 0.5),
    ] {
        for shape in ["--threads 1", "--threads 3 --pipeline 8", "-p fieldcount=1 --pipeline 2"] {
            let arguments = format!("-P {letter} {SMALL} -p dataintegrity=true --seed 1 {shape}");
            let report = TestStore::loaded(&arguments).run(&arguments);
            assert_eq!((report.problem(), report.operations), (None, 4000), "{arguments}");
            assert!((ok(&report, section) as f64 / 4000.0 - share).abs() < 0.03, "{arguments}");
            assert_eq!(ok(&report, "VERIFY"), ok(&report, "READ"));
            assert_eq!(latency(&report, section).operations, ok(&report, section));
        }
    }
}

#[test]
fn racing_updates_of_different_fields_all_survive() {
    for letter in ["a", "f"] {
        let arguments = format!("-P {letter} {SMALL} -p recordcount=3 --threads 4 --pipeline 4");
        let store = TestStore::loaded(&arguments);
        let report = store.run(&arguments);
        let state = store.state();
        assert!(report.problem().is_none() && state.rejections > 0);
        let changes = state.history.values().flat_map(|values| values.windows(2));
        assert_eq!(changes.clone().count() as u64, ok(&report, "UPDATE"));
        for pair in changes {
            // A write from a stale read would also put back an older value of another field.
            let changed = pair[0].chunks(16).zip(pair[1].chunks(16)).filter(|(a, b)| a != b);
            assert!(changed.count() <= 1);
        }
    }
}

#[test]
fn an_update_is_one_put_unless_it_changes_one_field_of_several() {
    for (setting, calls) in [("fieldcount=1", 1), ("writeallfields=true", 1), ("fieldcount=2", 2)] {
        let arguments = format!("-P a {SMALL} -p {setting}");
        let store = TestStore::loaded(&arguments);
        let report = store.run(&arguments);
        assert_eq!(store.state().keys.len() as u64, 4000 + (calls - 1) * ok(&report, "UPDATE"));
        let lines = [("RoundTrips", calls), ("Verbs", 2 * calls), ("Bytes", 30 * calls)]
            .map(|(measure, each)| format!("[UPDATE], {measure}PerOp, {each}.000\n"));
        assert!(report.to_string().contains(&lines.concat()), "{report}");
    }
}

#[test]
fn a_read_modify_write_is_one_operation_that_also_counts_as_a_read_and_an_update() {
    let arguments = format!("-P f {SMALL} -p readproportion=0");
    let report = TestStore::loaded(&arguments).run(&arguments);
    assert_eq!(report.operations, 4000);
    for (section, round_trips) in [("READ", 4000), ("UPDATE", 4000), ("READ-MODIFY-WRITE", 8000)] {
        let cost = report.sections[section].cost.unwrap();
        assert_eq!((ok(&report, section), cost.round_trips), (4000, round_trips));
    }
}

#[test]
fn new_records_are_read_but_never_before_they_are_stored() {
    for distribution in ["latest", "zipfian", "exponential"] {
        let arguments = format!(
            "-P d {SMALL} -p insertproportion=0.5 -p requestdistribution={distribution} \
             -p insertorder=ordered --threads 4 --pipeline 16"
        );
        let store = TestStore::loaded(&arguments);
        let report = store.run(&arguments);
        assert_eq!(report.problem(), None);
        let state = store.state();
        assert_eq!(state.history.len() as u64, 200 + ok(&report, "INSERT"));
        let is_new =
            |key: &&Vec<u8>| str::from_utf8(&key[4..]).unwrap().parse::<u64>().unwrap() > 199;
        assert!(state.keys.iter().filter(is_new).count() as u64 > ok(&report, "INSERT"));
    }
}

#[test]
fn a_pipeline_hands_the_store_that_many_calls_at_once() {
    let store = TestStore::default();
    store.drive(Phase::Load, "-p recordcount=70 --pipeline 32");
    assert_eq!(store.state().batch_sizes, [32, 32, 6]);
}

#[test]
fn a_load_inserts_exactly_its_range_and_a_sequential_run_reads_it_once() {
    let arguments = "-P c -p recordcount=900 -p insertstart=95 -p insertcount=301 --threads 3 \
                     -p insertorder=ordered -p zeropadding=4 -p operationcount=301 \
                     -p requestdistribution=sequential";
    let store = TestStore::loaded(arguments);
    assert_eq!(store.run(arguments).problem(), None);
    let mut state = store.state();
    state.keys.sort();
    let expected: Vec<_> = (95..396).map(|index| format!("user{index:04}").into_bytes()).collect();
    assert_eq!((&state.keys, state.history.len()), (&expected, 301));
}

#[test]
fn a_seed_repeats_the_calls_and_another_seed_does_not() {
    let calls = |seed| {
        let store = TestStore::loaded(&format!("{SMALL} --seed 0"));
        store.run(&format!("-P a {SMALL} --seed {seed}"));
        let state = store.state();
        (state.keys.clone(), state.history.clone())
    };
    assert!(calls(1) == calls(1));
    assert!(calls(1).0 != calls(2).0);
}

#[test]
fn failures_are_reported_apart_with_the_first_cause_and_are_not_throughput() {
    let mut store = TestStore::loaded(SMALL);
    store.fault = Some(Box::new(|nth| (nth % 4 == 1).then(|| format!("fault {nth}\x1b"))));
    let report = store.run(&format!("-P c {SMALL}"));
    assert_eq!((ok(&report, "READ"), returned(&report, "READ", "ERROR")), (3000, 1000));
    assert_eq!(latency(&report, "READ-FAILED").operations, 1000);
    assert_eq!((report.throughput * report.run_time_ms / 1e3).round(), 3000.0);
    let problem = report.problem().unwrap();
    assert!(problem.starts_with("1000 of 4000 operations failed. The first: READ of user"));
    assert!(problem.ends_with(": fault 1\u{fffd}"), "{problem}");
}

#[test]
fn missing_and_damaged_records_fail_with_their_own_statuses() {
    let arguments = format!("-P f {SMALL} -p dataintegrity=true");
    let report = TestStore::default().run(&arguments);
    assert_eq!(returned(&report, "READ", "NOT_FOUND"), 4000);
    assert!(report.problem().unwrap().contains("run `ycsb load` first"));

    let store = TestStore::loaded(&arguments);
    store.state().history.values_mut().for_each(|values| values[0][63] ^= 1);
    let report = store.run(&arguments);
    assert_eq!((returned(&report, "VERIFY", "UNEXPECTED_STATE"), report.failed), (4000, 4000));
}

#[test]
fn a_load_stops_at_its_first_failed_insert() {
    let mut store = TestStore::default();
    store.fault = Some(Box::new(|nth| (nth >= 50).then(|| "full".into())));
    let report = store.drive(Phase::Load, SMALL);
    assert_eq!((report.operations, report.failed), (50, 1));
    assert!(report.problem().unwrap().starts_with("stopped early: an insert failed"));
}

#[test]
fn a_stall_under_a_target_shows_in_the_latency_of_all_that_fell_due() {
    let mut store = TestStore::loaded(SMALL);
    store.fault = Some(Box::new(|nth| {
        thread::sleep(Duration::from_millis(if nth == 0 { 200 } else { 0 }));
        None
    }));
    let report = store.run(&format!("-P c {SMALL} -p operationcount=300 --target 1000"));
    let slow = |section| -> u64 {
        let histogram = latency(&report, section).histogram_ns.iter();
        histogram.filter(|(ns, _)| *ns >= 100_000_000).map(|(_, count)| count).sum()
    };
    assert!(slow("Intended-READ") >= 100 && slow("READ") < 10, "{report}");
    assert!(report.run_time_ms >= 299.0);
}

#[test]
fn a_warm_up_is_not_measured() {
    let store = TestStore::loaded(SMALL);
    let report = store.run(&format!("-P c {SMALL} --warmup 500ms"));
    assert_eq!(ok(&report, "READ"), 4000);
    assert!(store.state().keys.len() > 4000);
}

#[test]
fn an_endless_run_ends_at_its_time_limit_or_when_interrupted() {
    let (store, endless) = (TestStore::loaded(SMALL), format!("-P a {SMALL} -p operationcount=0"));
    let report = store.run(&format!("{endless} -p maxexecutiontime=0.05"));
    assert!(report.problem().is_none() && report.run_time_ms >= 50.0);

    let store = TestStore::loaded(SMALL);
    let report = thread::scope(|scope| {
        let run = scope.spawn(|| store.run(&endless));
        while store.state().keys.is_empty() {
            thread::yield_now();
        }
        store.interrupted.store(true, Ordering::Relaxed);
        run.join().unwrap()
    });
    assert!(report.operations > 0 && report.problem().unwrap().contains("interrupted"));
}

#[test]
fn clients_split_the_load_the_inserts_and_the_seed_and_their_reports_merge() {
    let store = &TestStore::default();
    let together = |phase| {
        thread::scope(|scope| {
            let clients = [2, 1, 0].map(|index| {
                let arguments = format!("-P d {SMALL} --seed 1 --clients 3 --client-index {index}");
                scope.spawn(move || store.drive(phase, &arguments))
            });
            clients.map(|client| client.join().unwrap())
        })
    };
    assert_eq!(together(Phase::Load).map(|report| report.operations), [67, 67, 66]);
    let parts = together(Phase::Run);
    let inserts = parts.each_ref().map(|part| ok(part, "INSERT"));
    assert_ne!(inserts, [inserts[0]; 3]);

    let mut sum = parts[0].clone();
    sum.merge(parts[1].clone()).unwrap();
    assert_eq!(sum.missing_client(), Some(0));
    assert!(sum.clone().merge(parts[1].clone()).unwrap_err().to_string().contains("twice"));
    sum.merge(parts[2].clone()).unwrap();
    assert_eq!((sum.problem(), sum.operations), (None, 12_000));
    assert_eq!(latency(&sum, "READ").operations, ok(&sum, "READ"));
    let longest = parts.iter().map(|part| latency(part, "READ").max_us).fold(0.0, f64::max);
    assert_eq!(latency(&sum, "READ").max_us, longest);

    let state = store.state();
    let records = state.history.iter().filter(|(key, _)| key.starts_with(b"user"));
    assert!(records.clone().all(|(_, values)| values.len() == 1));
    assert_eq!(records.count() as u64, 200 + inserts.iter().sum::<u64>());
}

#[test]
fn no_client_starts_before_the_last_arrives_even_after_an_earlier_meeting() {
    let store = &TestStore::loaded(SMALL);
    let run =
        |index| store.run(&format!("-P c {SMALL} --seed 1 --clients 2 --client-index {index}"));
    for first in [0, 1, 0] {
        store.state().keys.clear();
        thread::scope(|scope| {
            scope.spawn(|| run(first));
            while store.state().keys.len() < 20 {
                thread::sleep(Duration::from_millis(1));
            }
            let waiting = store.state().keys.iter().all(|key| key.starts_with(b"ycsb:"));
            assert!(waiting);
            assert_eq!(run(1 - first).operations, 4000);
        });
    }
}

#[test]
fn sampling_changes_no_call_count_cost_or_failure() {
    for shape in [
        "--pipeline 1",
        "--pipeline 32",
        "--pipeline 7 -p insertorder=ordered -p zeropadding=5",
        "--pipeline 100 -p fieldlengthdistribution=uniform",
        "-p zeropadding=20",
        "-p zeropadding=21",
        "-p insertproportion=0.1",
    ] {
        let [all, sampled] = [1, 9].map(|sample| {
            let arguments = format!("-P a {SMALL} -p fieldcount=1 --seed 1 {shape}");
            let mut store = TestStore::loaded(&arguments);
            store.fault = Some(Box::new(|nth| (nth % 500 == 133).then(|| format!("fault {nth}"))));
            let report = store.run(&format!("{arguments} --sample {sample}"));
            let counts = ["READ", "UPDATE"].map(|name| &report.sections[name]);
            let counts = counts.map(|section| (section.returns.clone(), section.cost));
            let state = store.state();
            let calls = (state.keys.clone(), state.history.clone(), state.batch_sizes.clone());
            (report.problem().unwrap(), counts, calls)
        });
        assert_eq!((all.0, all.1), (sampled.0, sampled.1), "{shape}");
        assert!(all.2 == sampled.2, "{shape}");
    }
}
