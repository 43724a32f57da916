//! Round trips, verbs and bytes of clients that have just connected, on each region format.

use anyhow::Result;

use super::names::*;
use crate::{
    lab::{Data, Driver, Lab},
    raw::{Case, Raw},
};

pub const LOAD: &str = "load";
pub const GETS: &str = "uniform GETs";
pub const FIRST_PUT: &str = "first PUT of a key";
pub const SHARED_A: &str = "workload A, shared";

pub fn measure(lab: &Lab, raw: &mut Raw) -> Result<()> {
    for (format, subject) in (1..).zip(FORMATS) {
        let node =
            |data: Data| lab.node_of_format(format, data.node_bytes(50), "--transport shm,tcp");
        let (data, large) = (lab.data, node(lab.data)?);
        let client = |node, data| lab.client(node, "--transport tcp", data);
        let mut add = |work, run| raw.add(subject, &Case::new(work, "", 0), run);
        add(LOAD, client(&large, data)?.count("load --pipeline 32")?.0);
        for (name, work, keys) in [(GETS, "GET", "uniform"), (FIRST_PUT, "PUT", "sequential")] {
            let line = Driver::counted(&Case::new(work, keys, 32), data.records / 4);
            add(name, client(&large, data)?.count(&line)?.0);
        }

        let (data, small) = (data.part(10), node(data.part(10))?);
        client(&small, data)?.loaded()?;
        for (name, work) in [("workload B, shared", "B"), (SHARED_A, "A")] {
            let clients: Vec<_> =
                (0..SHARERS).map(|_| client(&small, data)).collect::<Result<_>>()?;
            let line = Driver::counted(&Case::new(work, "zipfian", 32), data.records);
            add(name, Driver::each_does(&Vec::from_iter(&clients), &line)?);
        }
        let line = Driver::counted(&Case::new("PUT", "uniform", 32), 4 * data.records);
        add("PUT with its cleaning", client(&small, data)?.once_each("PUT")?.count(&line)?.0);
    }
    Ok(())
}
