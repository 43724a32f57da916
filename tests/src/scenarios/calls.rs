//! Calls that must not wait for one another.

mod frozen_node;
mod hot_key;
mod store_down;

use std::time::Duration;

use anyhow::Result;

pub use self::{frozen_node::FrozenNode, hot_key::HotKey, store_down::StoreDown};

fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_time().build()?)
}

/// The times below which these shares of some times are.
fn quantiles<const N: usize>(times: &mut [Duration], shares: [f64; N]) -> [Duration; N] {
    times.sort_unstable();
    let at = |share: f64| ((times.len().max(1) - 1) as f64 * share) as usize;
    shares.map(|it| times.get(at(it)).copied().unwrap_or_default())
}
