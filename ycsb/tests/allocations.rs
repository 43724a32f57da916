//! The driver allocates nothing for each operation. This is the only test in its process.

use std::alloc::System;

use clap::Parser;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use ycsb::{Arguments, Phase};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn a_hundred_thousand_operations_take_only_the_allocations_of_setting_up() {
    let directory = tempfile::TempDir::new().unwrap();
    let export = format!("exportfile={}", directory.path().join("report").display());
    let null = ["null -P a", "null -P d", "null -P f -p fieldcount=1", "null -P a --pipeline 32"];
    let farkv = cfg!(target_os = "linux").then_some("farkv -P c --transport shm");
    for workload in null.into_iter().chain(farkv) {
        let allocations = |operations: u64| {
            let line =
                format!("ycsb {workload} -p recordcount=99 -p operationcount={operations} -p");
            let arguments = Arguments::parse_from(line.split(' ').chain([export.as_str()]));
            let region = Region::new(ALLOCATOR);
            let report = ycsb::cli::measure(Phase::Run, &arguments).unwrap();
            assert_eq!(report.operations, operations);
            region.change().allocations + region.change().reallocations
        };
        // What setting up takes depends on the host, whose memory limits a node reads.
        let (few, many) = (allocations(100), allocations(100_000));
        assert!(many < few + 500, "{workload}: {few} allocations, and then {many}");
    }
}
