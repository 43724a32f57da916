//! The memory that the records take, and that the address cache takes for each entry.

use anyhow::Result;

use super::names::*;
use crate::{
    lab::{Data, Lab},
    raw::{Case, Raw, run},
};

pub fn measure(lab: &Lab, raw: &mut Raw) -> Result<()> {
    let (case, records) = (Case::default(), ("records", lab.data.records as f64));
    let valkey = lab.client(&lab.valkey("tcp")?, "", lab.data)?.loaded()?;
    let farkv = lab.shm(lab.data, 50)?;
    raw.add(FARKV, &case, run([records, ("bytes", farkv.server().live_bytes()?)]));

    // Two clients read the same keys. One has no cache, and one's is too small, and so is full. The
    // round trips that it saves tell how many keys it holds.
    let data = Data { records: lab.data.records.min(500_000), ..lab.data };
    let setting = data.records * 8;
    let client = |cache| {
        let flags = format!("--transport tcp --cache {cache}");
        let client = lab.client(farkv.server(), &flags, data)?.warmed()?;
        let line = client.timed(&Case::new("GET", "uniform", 64));
        let whole = format!("{line} -p maxexecutiontime=0 -p operationcount={}", data.records);
        let (run, _) = client.count(&whole)?;
        anyhow::Ok((run["round_trips"] / run["operations"], client.resident_bytes()?))
    };
    let ((trips_without, bytes_without), (trips, bytes)) = (client(0)?, client(setting)?);
    let hit_rate = (trips_without - trips) / (trips_without - 1.0);
    let figures = [
        ("setting_bytes", setting as f64),
        ("bytes", bytes - bytes_without),
        ("entries", hit_rate * data.records as f64),
    ];
    raw.add(CACHE, &case, run(figures));

    // Last, when it has had the time to finish growing its table.
    raw.add(VALKEY, &case, run([records, ("bytes", valkey.server().used_memory()?)]));
    Ok(())
}
