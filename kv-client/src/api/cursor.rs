//! The place of a walk through the whole index.

use layouts::index::KeyHash;

#[cfg(feature = "cluster")]
use crate::cluster::protocol::Listing;
use crate::{Client, Error, protocol::engine::Stop, runtime::LaneWorker};

/// The keys of a page, with an error for each that cannot be read.
pub type Keys = Vec<Result<Vec<u8>, Error>>;

#[derive(Debug)]
pub(crate) struct Cursor {
    next: Option<KeyHash>,
    /// The seed of the store in which it began. Hashes mean nothing in any other.
    store: Option<u64>,
    /// In a cluster, this takes their place.
    #[cfg(feature = "cluster")]
    listing: Option<Box<Listing>>,
}

impl Cursor {
    pub const START: Self = Self {
        next: Some(KeyHash(0)),
        store: None,
        #[cfg(feature = "cluster")]
        listing: None,
    };

    pub fn has_ended(&self) -> bool {
        self.next.is_none()
    }

    pub(super) fn end(&mut self) {
        self.next = None;
    }

    /// How much of the index is behind it, from 0 to 1.
    pub fn progress(&self) -> f64 {
        #[cfg(feature = "cluster")]
        if let Some(listing) = &self.listing {
            return listing.progress();
        }
        self.next.map_or(1.0, |it| it.0 as f64 / u64::MAX as f64)
    }

    /// Has one page of a cluster visited. An error ends it.
    #[cfg(feature = "cluster")]
    pub(super) fn step_listing(
        &mut self,
        visit: impl FnOnce(&mut Listing) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (listing, next) = (self.listing.get_or_insert_default(), self.next.take());
        visit(listing)?;
        self.next = next.filter(|_| !listing.has_ended());
        Ok(())
    }

    /// Has one page of a node visited, unless it has ended. An error ends it.
    pub fn step(
        &mut self,
        client: &Client,
        mut visit: impl FnMut(&mut LaneWorker, KeyHash) -> Result<Option<KeyHash>, Stop>,
    ) -> Result<(), Error> {
        let Some(hash) = self.next.take() else { return Ok(()) };
        // A node that answers at once never makes a call consult its deadline.
        if fabric::interrupt::poll(std::time::Instant::now) {
            return Err(Error::interrupted());
        }
        self.next = client.with_worker(|worker| {
            let seed = worker.session().geometry.shape().seed;
            match *self.store.get_or_insert(seed) == seed {
                true => visit(worker, hash),
                false => {
                    Err(Error::not_applied("the node has started again with another store").into())
                }
            }
        })?;
        Ok(())
    }
}
