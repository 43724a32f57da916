//! What outlasts a node: its region's file, and the copies that an operator takes of that.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use kv_server::Ending;
use layouts::{Address, region::Lineage};

use super::Machine;

/// One region's file, on which one node after another starts.
pub struct Store {
    pub address: String,
    /// What its header records.
    pub lineage: RefCell<Lineage>,
    /// A copy from just before its latest node started.
    pub backup: RefCell<Option<Rc<Image>>>,
    /// Whether it was lost, or had a copy put in its place.
    pub is_destroyed: Cell<bool>,
}

/// A copy of a region.
pub struct Image {
    pub bytes: Vec<u8>,
    pub lineage: Lineage,
    /// What a node that opens it makes of its header.
    pub ending: Ending,
}

impl Store {
    pub fn new(address: String, lineage: Lineage) -> Rc<Self> {
        let (backup, is_destroyed) = Default::default();
        Rc::new(Self { address, lineage: lineage.into(), backup, is_destroyed })
    }
}

impl Image {
    pub fn of(machine: &Machine, ending: Ending) -> Rc<Self> {
        let region = &machine.world.region;
        let mut bytes = vec![0; region.bytes() as usize];
        region.read(Address(0), &mut bytes).expect("it is as long as the region");
        Rc::new(Self { bytes, lineage: machine.store.lineage.borrow().clone(), ending })
    }
}
