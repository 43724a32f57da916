//! Read-modify-write: a read, the caller's change, and a write on condition that the key is as it was read.
//!
//! The updates of one key in a batch are a **chain**. They share the read and the write, so they do not
//! contend with each other.

use std::time::{Duration, SystemTime};

use fabric::Deadline;
use layouts::Moment;

use super::Draft;
use crate::{Call, Client, Error, Replies, protocol::op::Outcome, runtime::Loss};

/// A chain pauses before each attempt after so many.
const EAGER_ATTEMPTS: u32 = 3;

/// One key for [`Client::update_batch`].
#[derive(Clone, Copy, Debug)]
pub struct Update<'a> {
    key: &'a [u8],
    reading: Reading,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Reading {
    Length,
    SmallValue,
    Value,
}

impl<'a> Update<'a> {
    /// Its draft has the key's value.
    pub fn new(key: &'a [u8]) -> Self {
        Self { key, reading: Reading::Value }
    }

    /// Its draft has the value if [`Call::get_small`] would return it, and otherwise may have only its length.
    #[doc(hidden)]
    pub fn of_small_value(key: &'a [u8]) -> Self {
        Self { key, reading: Reading::SmallValue }
    }

    /// Its draft may have only the value's length, so a long value is not moved.
    #[doc(hidden)]
    pub fn without_value(key: &'a [u8]) -> Self {
        Self { key, reading: Reading::Length }
    }
}

impl Client {
    /// Reads a key, lets `change` make anything of its value and expiry, and writes that atomically. Returns
    /// what `change` did. Round trips: 3 or 4, and those of a `get` if nothing is changed.
    ///
    /// If another write comes in between, `change` runs again on what that left. So it should do nothing
    /// but compute. The client's own time to live does not apply.
    ///
    /// ```
    /// # let server = kv_server::Server::start(kv_server::Config::new(16 << 20).listen("127.0.0.1:0"))?;
    /// # let client = kv_client::Client::connect(server.address())?;
    /// client.put("log", "one")?;
    /// client.update("log", |draft| draft.value_mut().extend(b", two"))?;
    /// assert_eq!(client.get("log")?.unwrap().value, b"one, two");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn update<T>(
        &self,
        key: impl AsRef<[u8]>,
        mut change: impl FnMut(&mut Draft) -> T,
    ) -> Result<T, Error> {
        self.update_batch(&[Update::new(key.as_ref())], |_, draft| change(draft)).remove(0)
    }

    /// Makes many updates in about the round trips of one. `change` is told the index of each.
    ///
    /// Each is linearizable and has a result of its own. Those of one key share a read and a write, and
    /// take effect in any order.
    pub fn update_batch<T>(
        &self,
        updates: &[Update<'_>],
        change: impl FnMut(usize, &mut Draft) -> T,
    ) -> Vec<Result<T, Error>> {
        let mut order = Vec::from_iter(0..updates.len());
        order.sort_by_key(|&it| updates[it].key);
        let mut chains = Vec::from_iter(order.chunk_by(|&a, &b| updates[a].key == updates[b].key));
        let results = Vec::from_iter(updates.iter().map(|_| Err(Error::Full)));
        let mut batch = UpdateBatch { updates: updates.to_vec(), change, results };

        let (hot_keys, mut deadline) =
            (&self.route.dialler().hot_keys, Deadline::after(self.timeout));
        let (mut left, mut attempts) = (self.timeout, 0);
        deadline.start();
        while !chains.is_empty() {
            chains = batch.attempt(&self.with_timeout(left), chains);
            attempts += 1;
            let (before, rest) = (left, deadline.remaining().unwrap_or_default());
            if attempts >= EAGER_ATTEMPTS && !chains.is_empty() {
                let (was_retry, took) = (attempts > EAGER_ATTEMPTS, before.saturating_sub(rest));
                deadline.sleep(hot_keys.pause(Loss { was_retry, took, left: rest }));
            }
            left = deadline.remaining().unwrap_or_default();
            if left.is_zero() {
                chains.drain(..).for_each(|it| batch.fail(it, &Error::contended()));
            }
        }
        (attempts > EAGER_ATTEMPTS).then(|| hot_keys.relax());
        batch.results
    }

    /// The time on its node's clock, or on that of any node of its cluster.
    fn now(&self) -> Moment {
        let own = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO).as_micros() as u64;
        let now = self
            .check_process()
            .ok()
            .and_then(|()| self.route.with_connected(|it| it.session().clock.now()));
        now.unwrap_or_else(|| Moment(own()))
    }
}

struct UpdateBatch<'a, F, T> {
    updates: Vec<Update<'a>>,
    change: F,
    /// That of an update whose chain has not ended means nothing.
    results: Vec<Result<T, Error>>,
}

impl<F: FnMut(usize, &mut Draft) -> T, T> UpdateBatch<'_, F, T> {
    /// Reads and writes the key of each chain once. Returns the chains that must run again.
    fn attempt<'c>(&mut self, client: &Client, chains: Vec<&'c [usize]>) -> Vec<&'c [usize]> {
        let (mut replies, mut again) = (Replies::default(), Vec::new());
        let read = |chain: &&[usize]| {
            let key = self.updates[chain[0]].key;
            match chain.iter().map(|&it| self.updates[it].reading).max() {
                Some(Reading::Value) => Call::get(key),
                Some(Reading::SmallValue) => Call::get_small(key),
                _ => Call::metadata(key),
            }
        };
        client.batch(&Vec::from_iter(chains.iter().map(read)), &mut replies);

        let (now, mut changed) = (client.now(), Vec::new());
        for (chain, outcome) in chains.into_iter().zip(replies.outcomes()) {
            if let Outcome::Failed(error) = outcome {
                self.fail(chain, error);
                continue;
            } else if let Outcome::Present(_) = outcome {
                chain.iter().for_each(|&it| self.updates[it].reading = Reading::Length);
                again.push(chain);
                continue;
            }
            // The updates before the first change have seen only what was read, and so are done.
            let (mut draft, mut done) = (Draft::new(outcome, &replies.values, now), 0);
            for &index in chain {
                self.results[index] = Ok((self.change)(index, &mut draft));
                done += usize::from(!draft.is_changed());
            }
            changed.extend((done < chain.len()).then(|| (&chain[done..], draft)));
        }

        let writes = changed
            .iter()
            .filter_map(|(chain, it)| Some((*chain, it.write(self.updates[chain[0]].key)?)));
        let (chains, writes): (Vec<_>, Vec<_>) = writes.unzip();
        client.batch(&writes, &mut replies);
        for (chain, outcome) in chains.into_iter().zip(replies.outcomes()) {
            match outcome {
                Outcome::Rejected(_) => again.push(chain),
                // One update's value must not fail the others of its chain.
                Outcome::Failed(Error::Full | Error::ValueTooLarge { .. } | Error::Denied(_))
                    if chain.len() > 1 =>
                {
                    again.extend(chain.chunks(1));
                }
                Outcome::Failed(error) => self.fail(chain, error),
                _ => {}
            }
        }
        again
    }

    fn fail(&mut self, chain: &[usize], error: &Error) {
        chain.iter().for_each(|&it| self.results[it] = Err(error.clone()));
    }
}
