//! Stands in for TLS in a build without it.

#![allow(missing_docs)]

use std::{
    io::{self, IoSlice, IoSliceMut},
    path::Path,
};

use super::stream::Plain;

const ABSENT: &str = "this program was built without TLS; build it with `--features tls`";

#[derive(Clone, Debug)]
pub enum Trust {}

impl Trust {
    pub fn read(_: &Path) -> io::Result<Self> {
        Err(io::Error::other(ABSENT))
    }

    pub(super) fn begin(&self, _: &str) -> io::Result<Tls> {
        match *self {}
    }
}

#[derive(Clone, Debug)]
pub enum Identity {}

impl Identity {
    pub fn read(_: &Path, _: &Path) -> io::Result<Self> {
        Err(io::Error::other(ABSENT))
    }

    pub(super) fn begin(&self) -> io::Result<Tls> {
        match *self {}
    }
}

#[derive(Debug)]
pub(super) enum Tls {}

impl Tls {
    pub fn is_handshaking(&self) -> bool {
        match *self {}
    }

    pub fn has_unread(&self) -> bool {
        match *self {}
    }

    pub fn send(&mut self, _: Plain<'_>, _: &[IoSlice<'_>]) -> io::Result<usize> {
        match *self {}
    }

    pub fn receive(&mut self, _: Plain<'_>, _: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match *self {}
    }

    pub fn advance(&mut self, _: &mut Plain<'_>) -> io::Result<bool> {
        match *self {}
    }
}
