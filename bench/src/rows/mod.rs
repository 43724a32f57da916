//! The rows of the benchmark. Each starts its own stores, and is stored in a file of its own.

pub mod cluster;
pub mod counts;
mod curves;
pub mod gateway;
pub mod instructions;
pub mod large;
mod memory;
pub mod names;
pub mod pools;
mod rdma;
mod snapshots;
mod speed;
pub mod trips;

use anyhow::Result;

use crate::{lab::Lab, machine, row::Row};

/// Measures a row, and replaces its stored results.
pub fn measure(row: Row, lab: &Lab) -> Result<()> {
    let measure = match row {
        Row::Counts => counts::measure,
        Row::Get => speed::get,
        Row::Put => speed::put,
        Row::Unix => speed::unix,
        Row::Scaling => speed::scaling,
        Row::Tcp => speed::tcp,
        Row::Rdma if machine::rdma_device().is_none() => return rdma::in_guest(lab),
        Row::Rdma => rdma::measure,
        Row::Lane => speed::lane,
        Row::Instructions => instructions::measure,
        Row::Trips => trips::tcp,
        Row::Memory => memory::measure,
        Row::Large => large::shm,
        Row::Python => large::python,
        Row::Pools => pools::measure,
        Row::Gateway => gateway::measure,
        Row::Snapshots => snapshots::measure,
        Row::Cluster => cluster::measure,
        Row::Latency => curves::latency,
        Row::Sizes => curves::sizes,
        Row::Fullness => curves::fullness,
    };
    let mut raw = lab.begin();
    measure(lab, &mut raw)?;
    raw.huge_pages = lab.huge_pages.get();
    raw.save(lab.results, row)
}
