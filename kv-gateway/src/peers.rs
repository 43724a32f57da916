//! The clients that are connected, as CLIENT LIST shows them.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Instant,
};

/// A client's names have only printable characters, and no space.
#[derive(Clone, Debug)]
pub struct Peer {
    pub address: String,
    pub since: Instant,
    pub name: String,
    pub library: String,
    pub library_version: String,
}

#[derive(Default)]
pub struct Peers(Mutex<Table>);

#[derive(Default)]
pub struct Table {
    pub connected: BTreeMap<u64, Peer>,
    pub accepted: u64,
    pub refused: u64,
}

impl Peers {
    pub fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives a new client its number, unless there are `most` already.
    pub fn admit(&self, address: String, most: u32) -> Option<u64> {
        let table = &mut *self.lock();
        if table.connected.len() >= most as usize {
            table.refused += 1;
            return None;
        }
        table.accepted += 1;
        let [name, library, library_version] = Default::default();
        let peer = Peer { address, since: Instant::now(), name, library, library_version };
        table.connected.insert(table.accepted, peer);
        Some(table.accepted)
    }
}

impl Peer {
    pub fn describe(&self, id: u64) -> String {
        let Self { address, since, name, library, library_version } = self;
        let age = since.elapsed().as_secs();
        format!(
            "id={id} addr={address} name={name} age={age} db=0 user=default lib-name={library} lib-ver={library_version}\n"
        )
    }
}
