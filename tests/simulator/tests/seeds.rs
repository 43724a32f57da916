//! The fixed seeds, and proof that the simulator can fail.

use std::{collections::BTreeSet, fs, ops::Range, path::Path, process::Command};

use farkv_simulator::{CLUSTER_MISTAKES, MISTAKES, Run};

const SEEDS: Range<u64> = 0..4000;
const CLUSTER_SEEDS: Range<u64> = 0..2000;
/// The rarest mistakes fail about one seed in a thousand, and any change reshuffles which.
const SEEDS_FOR_A_MISTAKE: Range<u64> = 0..20_000;

/// The names in every call of `reached` under a directory.
fn marked_branches(directory: &Path, names: &mut BTreeSet<String>) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            marked_branches(&path, names);
            continue;
        }
        for call in fs::read_to_string(&path).unwrap().split(" reached(").skip(1) {
            let argument = call.split(')').next().unwrap();
            names.extend(argument.split('"').skip(1).step_by(2).map(str::to_owned));
        }
    }
}

fn in_cluster(seed: u64) -> Run {
    Run { is_cluster: true, ..Run::new(seed) }
}

#[test]
fn the_fixed_seeds_pass_and_reach_every_rare_branch() {
    let mut unreached = BTreeSet::new();
    for source in ["src", "../../kv-client/src", "../../kv-server/src", "../../membership/src"] {
        let before = unreached.len();
        marked_branches(&Path::new(env!("CARGO_MANIFEST_DIR")).join(source), &mut unreached);
        assert!(unreached.len() > before, "no mark was found in {source}");
    }
    for run in SEEDS.map(Run::new).chain(CLUSTER_SEEDS.map(in_cluster)) {
        let report = run.simulate().unwrap_or_else(|failure| panic!("{failure}"));
        unreached.retain(|branch| !report.reached.contains_key(branch.as_str()));
    }
    assert!(unreached.is_empty(), "never reached: {unreached:?}");
}

#[test]
fn every_mistake_is_caught_within_the_budget() {
    for &mistake in MISTAKES.iter().chain(CLUSTER_MISTAKES) {
        let is_cluster = CLUSTER_MISTAKES.contains(&mistake);
        let run =
            |seed| Run { mistake: Some(mistake), is_cluster, ..Run::new(seed) }.simulate().err();
        // A search that gives up has caught nothing.
        let failure =
            SEEDS_FOR_A_MISTAKE.filter_map(run).find(|it| !it.reason.contains("too hard to judge"));
        let failure = failure.unwrap_or_else(|| panic!("{mistake:?} went unnoticed"));
        assert!(Run { mistake: None, ..failure.run }.simulate().is_ok(), "{failure}");
    }
}

#[test]
fn a_seed_gives_the_same_run_whatever_ran_before() {
    let run = |seed| Run { is_cluster: seed % 2 == 1, ..Run::new(seed) }.simulate().unwrap();
    let forwards: Vec<_> = (0..100).map(run).collect();
    for seed in (0..100).rev() {
        assert_eq!(run(seed), forwards[seed as usize], "seed {seed}");
    }
    assert_eq!(forwards.iter().map(|it| it.digest).collect::<BTreeSet<_>>().len(), 100);
}

fn simulate(arguments: &str) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_simulate"));
    let output = command.args(arguments.split(' ')).output().unwrap();
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

#[test]
fn the_command_that_a_failure_prints_replays_it() {
    let (status, first) = simulate("--threads 2 --mistake DoneAfterLosingEmptySlot");
    assert_eq!(status, Some(1), "{first}");
    let (failure, command) = first.split_once("replay: ").unwrap();
    let (status, replay) = simulate(command.lines().next().unwrap().split_once(" -- ").unwrap().1);
    assert_eq!(status, Some(1));
    assert!(replay.contains(failure) && replay.len() > 2 * first.len());
}

#[test]
fn bad_arguments_are_refused() {
    for arguments in ["--seeds 5..5", "--seeds x", "--threads 0", "--mistake None"] {
        assert_eq!(simulate(arguments), (Some(2), String::new()), "{arguments}");
    }
}
