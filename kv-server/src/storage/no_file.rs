//! Stands in for a store's file where there can be none.

use std::{io, path::Path, sync::Arc};

use fabric::Region;
use layouts::region::Lineage;

use super::Opened;
use crate::Config;

#[derive(Debug)]
pub enum StoreFile {}

pub enum LockedFile {}

impl LockedFile {
    pub fn lock(_: &Path, _: &Config, _: u64) -> Result<Self, &'static str> {
        Err("a region in a file needs Linux")
    }

    #[cfg(feature = "cluster")]
    pub fn lineage(&self) -> Option<&Lineage> {
        match *self {}
    }

    pub fn open(self, _: &Config, _: u64) -> Result<Opened, &'static str> {
        match self {}
    }
}

impl StoreFile {
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    pub fn record(&mut self, _: &Region, _: &Lineage) -> io::Result<()> {
        match *self {}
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

    pub fn mark_in_use(&mut self, _: &Arc<Region>, _: bool) -> io::Result<()> {
        match *self {}
    }

    pub fn close(&mut self, _: &Region, _: bool) -> io::Result<()> {
        match *self {}
    }
}
