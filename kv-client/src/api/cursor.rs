//! The place of a walk through the whole index.

use layouts::index::KeyHash;

use crate::{Client, Error, protocol::Stop, runtime::LaneWorker};

#[derive(Debug)]
pub(crate) struct Cursor {
    next: Option<KeyHash>,
    /// The seed of the store in which it began. Hashes mean nothing in any other.
    store: Option<u64>,
}

impl Cursor {
    pub const START: Self = Self { next: Some(KeyHash(0)), store: None };

    pub fn has_ended(&self) -> bool {
        self.next.is_none()
    }

    /// How much of the index is behind it, from 0 to 1.
    pub fn progress(&self) -> f64 {
        self.next.map_or(1.0, |it| it.0 as f64 / u64::MAX as f64)
    }

    /// Has one page visited, unless it has ended. An error ends it.
    pub fn step(
        &mut self,
        client: &Client,
        mut visit: impl FnMut(&mut LaneWorker, KeyHash) -> Result<Option<KeyHash>, Stop>,
    ) -> Result<(), Error> {
        let Some(hash) = self.next.take() else { return Ok(()) };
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
