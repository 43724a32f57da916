//! Each peer stores what the driver gives it and returns it, as `dataintegrity` checks byte by byte.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use ycsb::Report;

/// The reports of a series of phases on one store.
fn series(db: &str, lines: &str) -> Vec<Report> {
    let settings = "-P c -p recordcount=3000 -p operationcount=6000 -p dataintegrity=true";
    let mut child = Command::new(env!("CARGO_BIN_EXE_ycsb"))
        .args(["series", "--db", db, "-p", "writeallfields=true"])
        .args(settings.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(lines.as_bytes()).unwrap();
    let output = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// `scripts/test` runs tests of this name from its build with every feature.
mod outside {
    use super::*;

    #[test]
    fn every_peer_in_this_process_returns_what_was_loaded_and_nothing_else() {
        for db in ["floor", "dashmap", "papaya", "lmdb"] {
            for pipeline in [1, 32] {
                let all =
                    format!("--pipeline {pipeline} -threads 2 -p requestdistribution=sequential");
                let reports =
                    series(db, &format!("load {all}\nrun {all}\nrun {all} -p recordcount=6000"));
                let [_, loaded, half_absent] = &reports[..] else { panic!("{db}: {reports:?}") };
                assert_eq!(loaded.sections["VERIFY"].returns["OK"], 6000, "{db}");
                let reads = &half_absent.sections["READ"].returns;
                assert_eq!((reads["OK"], reads["NOT_FOUND"]), (3000, 3000), "{db}");
            }
        }
    }

    #[test]
    fn an_update_replaces_the_value_whether_or_not_its_length_changes() {
        let updates = "-p readproportion=0 -p updateproportion=1 -p requestdistribution=sequential";
        for db in ["dashmap", "papaya", "lmdb"] {
            for length in [100, 7] {
                let load = format!("load -p dataintegrity=false -p fieldlength={length}");
                let reports = series(db, &format!("{load}\nrun {updates}\nrun -P a --pipeline 32"));
                assert_eq!((reports[2].operations, reports[2].failed), (6000, 0), "{db}");
            }
        }
    }

    #[test]
    fn the_floor_refuses_a_write_once_it_has_been_read() {
        let reports = series("floor", "load\nrun\nrun -P a");
        assert!(reports[2].first_failure.as_ref().unwrap().contains("use workload C"));
    }
}
