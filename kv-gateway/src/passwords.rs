//! The passwords that let a client in, and what each allows.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use fabric::control::read_lines;
use sha2::{Digest, Sha256};

use crate::arguments::Arguments;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    None,
    Read,
    Write,
}

/// Only digests are compared, so the time that a guess takes says nothing of a password.
pub struct Passwords(Vec<([u8; 32], Access)>);

fn read_digests(path: Option<&Path>) -> Result<Vec<[u8; 32]>> {
    let Some(path) = path else { return Ok(Vec::new()) };
    let lines = read_lines(path).with_context(|| format!("cannot read passwords from {path:?}"))?;
    ensure!(!lines.is_empty(), "{path:?} has no password; make one with `openssl rand -hex 32`");
    Ok(lines.iter().map(|it| Sha256::digest(&it.1).into()).collect())
}

impl Passwords {
    pub fn read(arguments: &Arguments) -> Result<Self> {
        let writers = read_digests(arguments.password_file.as_deref())?;
        let readers = read_digests(arguments.read_password_file.as_deref())?;
        ensure!(
            !readers.iter().any(|it| writers.contains(it)),
            "a password for reading is also one for writing; make another"
        );
        let writers = writers.into_iter().map(|it| (it, Access::Write));
        Ok(Self(writers.chain(readers.into_iter().map(|it| (it, Access::Read))).collect()))
    }

    pub fn are_needed(&self) -> bool {
        !self.0.is_empty()
    }

    /// What a client may do before it has given one.
    pub fn at_first(&self) -> Access {
        if self.are_needed() { Access::None } else { Access::Write }
    }

    pub fn check(&self, password: &[u8]) -> Access {
        let digest: [u8; 32] = Sha256::digest(password).into();
        self.0.iter().find(|it| it.0 == digest).map_or(self.at_first(), |it| it.1)
    }
}
