//! A scan whose place is a number, so that any client can go on with it.

use crate::{Client, Error, types::Bookmark};

/// What [`Client::scan_page`] found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScanPage {
    /// Up to about a thousand keys. There may be none, though the scan has not ended.
    pub keys: Vec<Vec<u8>>,
    /// How many more records there are whose keys damage has made unreadable.
    pub unreadable: u64,
    /// The cursor of the next page, or 0 after the last. It is below 2^53, so a double holds it.
    pub next: u64,
}

impl Client {
    /// The keys that start with `prefix` in one page of the index. Start with a cursor of 0, and go on
    /// with each page's [`next`](ScanPage::next), at any time and from any client of the store.
    ///
    /// Each key that is present throughout comes at least once. It comes exactly once unless a cluster's
    /// map changes or a node gets a new store, after which the pages start again.
    pub fn scan_page(&self, prefix: impl AsRef<[u8]>, cursor: u64) -> Result<ScanPage, Error> {
        let mut found = Vec::new();
        let next = self.dispatch_page(Bookmark::of(cursor), prefix.as_ref(), &mut found)?;
        let (count, keys) = (found.len(), Vec::from_iter(found.into_iter().flatten()));
        Ok(ScanPage {
            unreadable: (count - keys.len()) as u64,
            keys,
            next: next.map_or(0, Bookmark::cursor),
        })
    }
}
