//! The handle, and the calls on keys.

use std::{
    ops::Range,
    slice,
    time::{Duration, Instant},
};

use fabric::{Registered, fork::Process, interrupt};
use layouts::Version;

use super::route::Route;
use crate::{
    Call, Conditional, Entry, Error, Metadata, Options, Replies,
    protocol::{
        engine::{Stop, WINDOW},
        op::{CallResult, Outcome, Sink},
    },
    types::Ttl,
};

/// A connection to one node, or to a cluster. Clones share it, and any number of threads may use them.
///
/// Every call is linearizable, and ends by its [deadline](Options::timeout). A key is any 1 to
/// 4,096 bytes. A value is any bytes up to 512 MiB, or about three quarters of a smaller node.
///
/// The round trips given are without contention, with the key's slot cached and not. A client
/// that loses its connection, or is fenced, connects again by itself. Dropping the last clone
/// finishes the segment that the client is cleaning, and gives back those that it holds.
#[derive(Clone, Debug)]
pub struct Client {
    pub(super) route: Route,
    pub(super) ttl: Ttl,
    pub(super) timeout: Duration,
    pub(super) process: Process,
}

impl Client {
    /// Connects to the node at `HOST:PORT` or at the path of its socket, over the best transport
    /// that works. With the feature `cluster`, `etcd://HOST:PORT/NAME` names a cluster.
    pub fn connect(address: impl ToString) -> Result<Self, Error> {
        Self::connect_with(address, Options::default())
    }

    /// Connects with settings.
    pub fn connect_with(address: impl ToString, options: Options) -> Result<Self, Error> {
        let (address, timeout) = (address.to_string(), options.timeout);
        // etcd's client and the card's driver have waits that cannot be interrupted.
        let route = interrupt::abandonable(move || Route::connect(&address, options));
        let route = route.map_err(Error::not_applied)??;
        Ok(Self { route, ttl: Ttl::Unset, timeout, process: Process::current() })
    }

    /// Whether this process is the child of a fork, and the client is its parent's. Its calls then
    /// give [`Error::Inherited`], and dropping it leaves the parent's session alone.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    /// Comes before any use of the store. In the child of a fork, its locks may be held for good.
    #[inline(always)]
    pub(super) fn check_process(&self) -> Result<(), Error> {
        if self.is_inherited() { Err(Error::Inherited) } else { Ok(()) }
    }

    /// A clone whose writes give their keys this time to live: `client.with_ttl(ttl).put(..)`.
    ///
    /// It runs on the node's clock, and a key that has expired is absent to every call. A write
    /// with none makes its key permanent, except that an increment keeps the key's expiry.
    #[must_use]
    pub fn with_ttl(&self, ttl: impl Into<Option<Duration>>) -> Self {
        Self { ttl: Ttl::new(ttl.into()), ..self.clone() }
    }

    /// A clone whose calls have this [deadline](Options::timeout).
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Takes memory of the caller's, such as a `Vec<u8>`, and pins it for the card. On `rdma`, a
    /// value of 4 KiB or more is then got into any part of it, and put from any, with no copy.
    ///
    /// It stays registered when the client connects again. Other transports need no registering.
    /// Going over the memlock limit gives [`Error::NotApplied`] if the client may use only `rdma`.
    /// Any other client logs a warning, and copies.
    pub fn register(&self, memory: impl AsMut<[u8]> + Send + 'static) -> Result<Registered, Error> {
        self.check_process()?;
        let memory = self.route.dialler().card.areas.add(memory);
        match self.with_worker(|it| it.lane().register(&memory).map_err(Stop::Failed)) {
            // The next session pins it.
            Ok(()) | Err(Error::Unavailable(_)) => Ok(memory),
            Err(error) => Err(error),
        }
    }

    /// A key's value, if it is present. Round trips: 1 or 2, and 1 for an absent key.
    ///
    /// A record that fails its checksum gives [`Error::Corrupt`].
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Entry>, Error> {
        let mut value = Vec::new();
        Ok(self.get_into(key, &mut value)?.map(|version| Entry { value, version }))
    }

    /// Like [`Client::get`], but the value replaces the contents of `value`, which is left empty
    /// if there is none. On one node, it allocates nothing if `value` has room.
    #[inline]
    pub fn get_into(
        &self,
        key: impl AsRef<[u8]>,
        value: &mut Vec<u8>,
    ) -> Result<Option<Version>, Error> {
        value.clear();
        Ok(self.single(Call::get(key.as_ref()), Sink::new(value))?.read())
    }

    /// Like [`Client::get`], but spreads the value over `buffers` in order, and returns its length.
    ///
    /// If they hold too little it gives [`Error::BufferTooSmall`]. Unless it returns a length, their
    /// contents mean nothing. Whatever it returns, nothing writes to them afterwards.
    pub fn get_into_slices(
        &self,
        key: impl AsRef<[u8]>,
        buffers: &mut [&mut [u8]],
    ) -> Result<Option<(usize, Version)>, Error> {
        let call = Call::get_into(key.as_ref(), 0..buffers.len());
        Ok(self.single(call, Sink { values: &mut Vec::new(), buffers })?.filled())
    }

    /// Like [`Client::get`], for the bytes that the value has within a range.
    ///
    /// On format 2, only the chunks of 64 KiB that hold those are moved and checked. On format 1 up to
    /// the whole value is.
    pub fn get_range(
        &self,
        key: impl AsRef<[u8]>,
        range: Range<usize>,
    ) -> Result<Option<Entry>, Error> {
        let mut value = Vec::new();
        let outcome = self.single(Call::get_range(key.as_ref(), range), Sink::new(&mut value))?;
        Ok(outcome.read().map(|version| Entry { value, version }))
    }

    /// Like [`Client::get_range`], for as many bytes from `start` on as `buffers` hold. Returns how many
    /// there were.
    pub fn get_range_into(
        &self,
        key: impl AsRef<[u8]>,
        start: usize,
        buffers: &mut [&mut [u8]],
    ) -> Result<Option<(usize, Version)>, Error> {
        let call = Call::get_range_into(key.as_ref(), start, 0..buffers.len());
        Ok(self.single(call, Sink { values: &mut Vec::new(), buffers })?.filled())
    }

    /// A key's version, length and time to live. It reads no value. Round trips: 1 or 2.
    pub fn metadata(&self, key: impl AsRef<[u8]>) -> Result<Option<Metadata>, Error> {
        Ok(self.plain(Call::metadata(key.as_ref()))?.metadata())
    }

    /// Whether a key is present. It reads no value. Round trips: 1 or 2.
    pub fn contains(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        Ok(self.plain(Call::contains(key.as_ref()))?.is_found())
    }

    /// Like [`Client::contains`], and a store that evicts then keeps the key while at least a tenth of its
    /// size is written.
    pub fn touch(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        Ok(self.plain(Call::touch(key.as_ref()))?.is_found())
    }

    /// Stores a value. Round trips: 1 or 3, and 1 or 2 for a new key.
    #[inline]
    pub fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<Version, Error> {
        Ok(self.plain(Call::put(key.as_ref(), value.as_ref()))?.written())
    }

    /// Like [`Client::put`], with a value that is these parts, one after another.
    pub fn put_slices(&self, key: impl AsRef<[u8]>, parts: &[&[u8]]) -> Result<Version, Error> {
        Ok(self.plain(Call::put(key.as_ref(), &[]).parts(parts))?.written())
    }

    /// Gives a key a new time to live, or with `None` makes it permanent, and says whether it was
    /// present. Its value and version stay. It copies the record, so it needs room. Round trips: 2
    /// or 3.
    pub fn expire(
        &self,
        key: impl AsRef<[u8]>,
        ttl: impl Into<Option<Duration>>,
    ) -> Result<bool, Error> {
        Ok(self.plain(Call::expire(key.as_ref(), ttl))?.is_found())
    }

    /// Stores a value if the key is absent. Round trips: 1 or 2.
    pub fn put_if_absent(
        &self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<Conditional, Error> {
        let call = Call::put_if_absent(key.as_ref(), value.as_ref());
        Ok(self.plain(call)?.conditional(Outcome::written))
    }

    /// Like [`Client::put_if_absent`], and a key that is present is [touched](Client::touch).
    pub fn put_or_touch(
        &self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<Conditional, Error> {
        let call = Call::put_or_touch(key.as_ref(), value.as_ref());
        Ok(self.plain(call)?.conditional(Outcome::written))
    }

    /// Stores a value if the key has this version. Round trips: 2 or 3.
    pub fn compare_and_swap(
        &self,
        key: impl AsRef<[u8]>,
        version: Version,
        value: impl AsRef<[u8]>,
    ) -> Result<Conditional, Error> {
        let call = Call::compare_and_swap(key.as_ref(), version, value.as_ref());
        Ok(self.plain(call)?.conditional(Outcome::written))
    }

    /// Deletes a key, and says whether it was present. It works in a full store. Round trips: 1 or 3.
    pub fn delete(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        Ok(self.plain(Call::delete(key.as_ref()))?.is_found())
    }

    /// Deletes a key if it has this version. Round trips: 2 or 3.
    pub fn delete_version(
        &self,
        key: impl AsRef<[u8]>,
        version: Version,
    ) -> Result<Conditional<()>, Error> {
        Ok(self.plain(Call::delete_version(key.as_ref(), version))?.conditional(drop))
    }

    /// Adds to a value that is decimal text, and returns the sum. An absent key counts as 0. Round
    /// trips: 2 or 3.
    ///
    /// Other text gives [`Error::NotANumber`], and a sum beyond `i64` [`Error::Overflow`]. Increments
    /// of one key that are in one batch, or that contend within one client, share a CAS.
    pub fn increment(&self, key: impl AsRef<[u8]>, by: i64) -> Result<i64, Error> {
        Ok(self.plain(Call::increment(key.as_ref(), by))?.counted())
    }

    /// Like [`Client::increment`], but the count starts again each `window`: a key that has no expiry
    /// gets that time to live, and any other keeps its own. That is a rate limiter in one call.
    pub fn increment_within(
        &self,
        key: impl AsRef<[u8]>,
        by: i64,
        window: Duration,
    ) -> Result<i64, Error> {
        Ok(self.plain(Call::increment_within(key.as_ref(), by, window))?.counted())
    }

    /// Carries out many calls in about the round trips of one, 64 at a time.
    ///
    /// Each call is linearizable and has a result of its own; the batch as a whole is not atomic.
    /// Calls on one key take effect in order. Once the node cannot be reached within a deadline,
    /// the remaining calls fail with [`Error::NotApplied`].
    pub fn batch(&self, calls: &[Call<'_>], replies: &mut Replies) {
        self.batch_into(calls, &mut [], replies);
    }

    /// Like [`Client::batch`], with buffers for the calls made by [`Call::get_into`].
    pub fn batch_into(&self, calls: &[Call<'_>], buffers: &mut [&mut [u8]], replies: &mut Replies) {
        let Replies { results, values } = replies;
        values.clear();
        results.clear();
        results.resize_with(calls.len(), || CallResult::PENDING);
        let is_long = calls.len() > WINDOW;
        let mut windows = calls.chunks(WINDOW).zip(results.chunks_mut(WINDOW));
        let result = windows.try_for_each(|(calls, out)| {
            // A long batch on a node that answers at once would never consult a deadline.
            if is_long && interrupt::poll(Instant::now) {
                self.count(calls, out, None);
                return Err(Error::interrupted());
            }
            let sink = Sink { values, buffers };
            if self.ttl == Ttl::Unset {
                return self.dispatch_any(calls, out, sink);
            }
            let mut own = [calls[0]; WINDOW];
            own.iter_mut().zip(calls).for_each(|(own, call)| *own = call.or_ttl(self.ttl));
            self.dispatch_any(&own[..calls.len()], out, sink)
        });
        windows.for_each(|(calls, out)| self.count(calls, out, None));
        self.conclude_all(results, &result);
    }

    #[inline(always)]
    fn dispatch_any(
        &self,
        calls: &[Call<'_>],
        results: &mut [CallResult],
        sink: Sink<'_, '_>,
    ) -> Result<(), Error> {
        match calls.iter().any(|it| it.kind.is_increment()) {
            true => self.dispatch_increments(calls, results, sink),
            false => self.dispatch(calls, results, sink),
        }
    }

    /// Like [`Client::conclude`], in place.
    #[inline(always)]
    pub(super) fn conclude_all(&self, results: &mut [CallResult], window: &Result<(), Error>) {
        for CallResult { outcome, .. } in results {
            match (&*outcome, window) {
                (Outcome::Pending, Err(error)) => *outcome = Outcome::Failed(error.clone()),
                (Outcome::Failed(Error::Full), _) => {
                    *outcome = Outcome::Failed(self.route.explain_full())
                }
                _ => {}
            }
        }
    }

    /// A call that returns no value.
    #[inline]
    fn plain(&self, call: Call<'_>) -> Result<Outcome, Error> {
        self.single(call.or_ttl(self.ttl), Sink::new(&mut Vec::new()))
    }

    #[inline]
    pub(crate) fn single(&self, call: Call<'_>, sink: Sink<'_, '_>) -> Result<Outcome, Error> {
        let mut result = CallResult::PENDING;
        let window = self.dispatch_any(&[call], slice::from_mut(&mut result), sink);
        self.conclude(result.outcome, window)
    }

    /// What a call came to, given what its window did.
    #[inline(always)]
    pub(super) fn conclude(
        &self,
        outcome: Outcome,
        window: Result<(), Error>,
    ) -> Result<Outcome, Error> {
        match outcome {
            Outcome::Failed(Error::Full) => Err(self.route.explain_full()),
            Outcome::Failed(error) => Err(error),
            Outcome::Pending => window.map(|()| unreachable!("a window left a call pending")),
            outcome => Ok(outcome),
        }
    }
}

#[cfg(test)]
mod tests {
    use kv_server::{Config, Server};

    use super::*;

    /// A window runs again in a new session, which may refuse what the last one carried out.
    #[test]
    fn a_call_that_has_ended_keeps_its_outcome_when_its_window_runs_again() -> anyhow::Result<()> {
        let node = Server::start(Config::new(16 << 20).listen("127.0.0.1:0"))?;
        let client = Client::connect(node.address())?;
        let (refused, written) = (Call::put(b"", b"value"), Outcome::Written(7.into()));
        let calls = [refused, Call::put(b"key", b"value"), refused];
        let mut results = [&written, &written, &Outcome::Pending]
            .map(|outcome| CallResult { outcome: outcome.clone(), ..CallResult::PENDING });
        client.dispatch(&calls, &mut results, Sink::new(&mut Vec::new()))?;
        let outcomes = results.map(|it| it.outcome);
        assert_eq!(outcomes, [written.clone(), written, Outcome::Failed(Error::EmptyKey)]);
        assert!(!client.contains("key")?, "a call was carried out twice");
        Ok(())
    }
}
