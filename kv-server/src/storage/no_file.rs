//! Stands in for a store's file where there can be none.

use std::{io, path::Path};

use fabric::Region;

use super::Opened;
use crate::Config;

#[derive(Debug)]
pub enum StoreFile {}

impl StoreFile {
    pub fn open(_: &Path, _: &Config, _: u64, _: u64) -> Result<Opened, &'static str> {
        Err("a region in a file needs Linux")
    }

    pub fn can_be_registered(&self) -> bool {
        match *self {}
    }

    pub fn was_loading(&self) -> bool {
        match *self {}
    }

    pub fn is_past_snapshot(&self) -> bool {
        match *self {}
    }

    pub fn mark_past_snapshot(&mut self, _: &Region, _: bool) -> io::Result<()> {
        match *self {}
    }

    pub fn mark_in_use(&mut self, _: &Region, _: bool) -> io::Result<()> {
        match *self {}
    }

    pub fn close(&mut self, _: &Region, _: bool) -> io::Result<()> {
        match *self {}
    }
}
