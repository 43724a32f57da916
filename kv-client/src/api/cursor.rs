//! The place of a walk through the whole index.

use layouts::index::KeyHash;

#[cfg(feature = "cluster")]
use super::store::Store;
use crate::{
    Client, Error,
    protocol::{Export, Stop},
    runtime::{LaneWorker, block_on},
};

type Keys = Vec<Result<Vec<u8>, Error>>;

#[derive(Debug)]
pub(crate) struct Cursor {
    next: Option<KeyHash>,
    /// The seed of the store in which it began. Hashes mean nothing in any other.
    store: Option<u64>,
    /// In a cluster, this takes their place.
    #[cfg(feature = "cluster")]
    listing: Option<Box<crate::cluster::Listing>>,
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

    /// How much of the index is behind it, from 0 to 1.
    pub fn progress(&self) -> f64 {
        #[cfg(feature = "cluster")]
        if let Some(listing) = &self.listing {
            return listing.progress();
        }
        self.next.map_or(1.0, |it| it.0 as f64 / u64::MAX as f64)
    }

    /// Adds the keys with a prefix of one more page. An error ends it.
    pub fn list(&mut self, client: &Client, prefix: &[u8], found: &mut Keys) -> Result<(), Error> {
        #[cfg(feature = "cluster")]
        if let Store::Cluster(cluster) = &client.store {
            let (listing, next) = (self.listing.get_or_insert_default(), self.next.take());
            client.check_process()?;
            block_on(listing.step(&mut cluster.fleet(client.timeout), prefix, found))?;
            self.next = next.filter(|_| !listing.has_ended());
            return Ok(());
        }
        self.step(client, |it, hash| block_on(it.scan_page(hash, prefix, found)))
    }

    /// Replaces `out` with one more page. An error ends it.
    pub fn export(&mut self, client: &Client, out: &mut Export) -> Result<(), Error> {
        #[cfg(feature = "cluster")]
        if client.store.node().is_none() {
            let mut keys = Vec::new();
            return self.list(client, b"", &mut keys).and_then(|()| client.export(keys, out));
        }
        self.step(client, |it, hash| block_on(it.export_page(hash, out)))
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
        self.next = client.run(|worker| {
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
