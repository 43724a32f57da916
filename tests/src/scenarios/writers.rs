//! Many writers, and the memory that each holds.

use anyhow::Result;
use clap::Subcommand;
use kv_client::Transport;

#[derive(Subcommand, Debug)]
#[allow(missing_docs)]
pub enum Scenario {}

impl Scenario {
    /// Runs it.
    pub fn run(self, _: Transport) -> Result<()> {
        match self {}
    }
}
