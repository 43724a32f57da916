//! The calls that go through the whole index: scan, check, and the audit that stats makes too.

use std::time::Duration;

use super::Cursor;
use crate::{
    Client, Damage, Error,
    protocol::inspect::{Audit, Depth, audit_page},
    runtime::block_on,
};

/// The keys of a store, from [`Client::scan`].
#[derive(Debug)]
pub struct Scan {
    client: Client,
    prefix: Vec<u8>,
    cursor: Cursor,
    found: Vec<Result<Vec<u8>, Error>>,
}

impl Scan {
    /// Whether the next item needs no round trip.
    pub(super) fn has_in_hand(&self) -> bool {
        !self.found.is_empty() || self.cursor.has_ended()
    }

    /// Like `next`, with the time that has passed since the caller asked taken off its deadline.
    pub(super) fn next_after(&mut self, waited: Duration) -> Option<Result<Vec<u8>, Error>> {
        let timeout = self.client.timeout;
        self.client.timeout = timeout.saturating_sub(waited);
        let item = self.next();
        self.client.timeout = timeout;
        item
    }
}

impl Iterator for Scan {
    type Item = Result<Vec<u8>, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.has_in_hand() {
            let Self { client, prefix, cursor, found } = self;
            if let Err(error) = cursor.list(client, prefix, found) {
                return Some(Err(error));
            }
        }
        self.found.pop()
    }
}

/// What [`Client::check`] found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CheckReport {
    /// Keys that are present.
    pub keys: u64,
    /// How many faults there are.
    pub faults: u64,
    /// The first thousand of them.
    pub damage: Vec<Damage>,
    /// In a cluster, how often a key's replicas differed. A write that is under way, or whose client
    /// died, leaves them so, and a check that may write finishes it.
    pub unfinished: Option<u64>,
}

impl CheckReport {
    const MOST_LISTED: usize = 1000;

    pub(super) fn note(&mut self, damage: Damage) {
        self.faults += 1;
        if self.damage.len() < Self::MOST_LISTED {
            self.damage.push(damage);
        }
    }
}

impl Client {
    /// The keys that start with `prefix`, in no useful order. Each key that is present throughout
    /// comes exactly once, whatever others do meanwhile; any other comes once or not at all.
    ///
    /// It reads a page of the index at a time, each within the deadline, and holds nothing back
    /// between pages. A key that cannot be read gives [`Error::Corrupt`], and the scan goes on.
    /// Any other error is the last item.
    pub fn scan(&self, prefix: impl AsRef<[u8]>) -> Scan {
        let prefix = prefix.as_ref().to_vec();
        Scan { client: self.clone(), prefix, cursor: Cursor::START, found: Vec::new() }
    }

    /// Audits the store while others use it: every slot names a sound record, no key has two
    /// slots, and no segment is lost. It reads every record. In a cluster it audits each node, and
    /// compares the versions and values of each key's replicas.
    pub fn check(&self) -> Result<CheckReport, Error> {
        self.dispatch_check()
    }

    pub(super) fn check_node(&self) -> Result<CheckReport, Error> {
        let mut report = CheckReport::default();
        let keys = self.audit(Depth::Check, |it| report.note(it))?.keys;
        match self.node_stats()?.lost_segments {
            0 => {}
            lost => report.note(Damage::LostSegments(lost)),
        }
        Ok(CheckReport { keys, ..report })
    }

    pub(super) fn audit(&self, depth: Depth, mut note: impl FnMut(Damage)) -> Result<Audit, Error> {
        let (mut audit, mut cursor) = (Audit::default(), Cursor::START);
        let mut value = Vec::new();
        while !cursor.has_ended() {
            cursor.step(self, |it, hash| block_on(audit_page(it, hash, depth, &mut audit)))?;
            audit.damage.drain(..).for_each(&mut note);
            for (key, address) in audit.unchecked.drain(..) {
                match self.get_into(&key, &mut value) {
                    Err(Error::Corrupt(_)) => note(Damage::Record { address, key: Some(key) }),
                    result => _ = result?,
                }
            }
        }
        Ok(audit)
    }
}
