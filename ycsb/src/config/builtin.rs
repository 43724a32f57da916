//! The core workloads A to F, with enough records and operations for a few seconds.

use std::time::Duration;

/// When a run stops if its length is a built-in workload's: transports differ a hundredfold.
pub const TIME_LIMIT: Duration = Duration::from_secs(5);

/// The properties of the workload with this letter.
pub fn workload(letter: &str) -> Option<String> {
    let ([read, update, insert, scan, read_modify_write], distribution) = match letter {
        "a" | "A" => ([0.5, 0.5, 0.0, 0.0, 0.0], "zipfian"),
        "b" | "B" => ([0.95, 0.05, 0.0, 0.0, 0.0], "zipfian"),
        "c" | "C" => ([1.0, 0.0, 0.0, 0.0, 0.0], "zipfian"),
        "d" | "D" => ([0.95, 0.0, 0.05, 0.0, 0.0], "latest"),
        "e" | "E" => ([0.0, 0.0, 0.05, 0.95, 0.0], "zipfian"),
        "f" | "F" => ([0.5, 0.0, 0.0, 0.0, 0.5], "zipfian"),
        _ => return None,
    };
    Some(format!(
        "recordcount=100000
         operationcount=3000000
         readproportion={read}
         updateproportion={update}
         insertproportion={insert}
         scanproportion={scan}
         readmodifywriteproportion={read_modify_write}
         requestdistribution={distribution}"
    ))
}
