//! The programs that the benchmark starts.

use std::{
    env,
    path::PathBuf,
    process::{Child, Command},
};

use anyhow::{Context, Result};

/// A program from the same build as this one.
pub fn sibling(name: &str) -> Result<PathBuf> {
    Ok(env::current_exe()?.with_file_name(name))
}

/// A child that ends when this is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        let program = command.get_program().to_owned();
        let started = command.spawn().map(Self);
        started.with_context(|| format!("cannot start {program:?}; scripts/bench provides it"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
