//! Reads the keys and values of a store, a page at a time.

use layouts::{
    Moment,
    index::{KeyHash, Slot},
    snapshot::EntryHead,
};

use crate::protocol::{
    engine::{SessionLane, Stop, Worker},
    index::{Part, Reading, read_page, read_records},
};

/// What one page holds.
#[derive(Debug, Default)]
pub struct Export {
    /// The small records, as the entries of a snapshot.
    pub entries: Vec<u8>,
    /// How many those are.
    pub count: u64,
    /// The keys whose values are still to be read.
    pub unread: Vec<Vec<u8>>,
    /// How many records fail their checks.
    pub damaged: u64,
}

impl Export {
    pub fn clear(&mut self) {
        self.entries.clear();
        self.unread.clear();
        (self.count, self.damaged) = (0, 0);
    }

    pub fn add(&mut self, key: &[u8], value: &[u8], expiry: Moment) {
        let head = EntryHead { key_bytes: key.len(), value_bytes: value.len(), expiry };
        [&head.encode(), key, value].iter().for_each(|it| self.entries.extend_from_slice(it));
        self.count += 1;
    }
}

/// Replaces `out` with the page that serves `hash`, and returns the hash to go on from.
pub async fn export_page(
    worker: &mut Worker<impl SessionLane>,
    hash: KeyHash,
    out: &mut Export,
) -> Result<Option<KeyHash>, Stop> {
    worker
        .pinned(async |section| {
            loop {
                out.clear();
                let (page, now) = (read_page(section, hash).await?, section.cx.clock.now());
                let live: Vec<_> = page.slots_where(Slot::is_live).collect();
                let visit = |_, reading: Reading<'_>| match reading {
                    Reading::Sound { key, value: None, .. } => out.unread.push(key.to_vec()),
                    Reading::Sound { expiry, .. } if expiry <= now => {}
                    Reading::Sound { key, value: Some(value), expiry, .. } => {
                        out.add(key, value, expiry)
                    }
                    Reading::Damaged(_) => out.damaged += 1,
                };
                if read_records(section, page.leaf, &live, Part::Whole, visit).await? {
                    return Ok(page.leaf.node.next_hash());
                }
            }
        })
        .await
}
