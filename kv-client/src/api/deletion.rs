//! The calls that delete many keys: a scan, and a batch of deletes for each page that it reads.

use super::Cursor;
use crate::{AsyncClient, Call, Client, Error, Replies, Reply};

/// What [`Client::clear`] or [`Client::delete_prefix`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Deletion {
    /// How many keys this call deleted. One that expired, or that another deleted first, is not counted.
    pub keys: u64,
    /// Records that are left because damage has made their keys unreadable, so that they may or may
    /// not have the prefix. A put or a delete of such a key, by its name, still replaces it.
    pub unreadable: u64,
}

/// A deletion that is under way.
struct Purge {
    prefix: Vec<u8>,
    cursor: Cursor,
    so_far: Deletion,
}

impl Purge {
    fn of_all() -> Self {
        Self { prefix: Vec::new(), cursor: Cursor::START, so_far: Deletion::default() }
    }

    fn of_prefix(prefix: &[u8]) -> Result<Self, Error> {
        if prefix.is_empty() {
            let why = "an empty prefix would delete every key; use clear if that is what you want";
            return Err(Error::Setting(why.into()));
        }
        Ok(Self { prefix: prefix.to_vec(), ..Self::of_all() })
    }

    fn run(mut self, client: &Client) -> Result<Deletion, Error> {
        while !self.cursor.has_ended() {
            self = self.step(client)?;
        }
        Ok(self.so_far)
    }

    /// Each page is a piece of work of its own, so that dropping the future stops the deletion.
    async fn run_async(mut self, client: &AsyncClient) -> Result<Deletion, Error> {
        while !self.cursor.has_ended() {
            self = client.run(|client| self.step(client)).await?;
        }
        Ok(self.so_far)
    }

    /// Only [`Error::MaybeApplied`] may have changed the store, so an error that comes after the
    /// first delete is reported as that.
    fn step(mut self, client: &Client) -> Result<Self, Error> {
        match (self.delete_page(client), self.so_far.keys) {
            (Ok(()), _) => Ok(self),
            (Err(error), 0) => Err(error),
            (Err(Error::NotApplied(why) | Error::MaybeApplied(why)), _) => Err(self.cut_short(why)),
            (Err(error), _) => Err(self.cut_short(error)),
        }
    }

    fn cut_short(&self, why: impl std::fmt::Display) -> Error {
        let keys = self.so_far.keys;
        Error::MaybeApplied(format!("{keys} keys are deleted, and some may be left: {why}").into())
    }

    fn delete_page(&mut self, client: &Client) -> Result<(), Error> {
        let (mut found, mut replies) = (Vec::new(), Replies::default());
        self.cursor.list(client, &self.prefix, &mut found)?;
        let calls: Vec<_> = found.iter().flatten().map(|key| Call::delete(key)).collect();
        self.so_far.unreadable += (found.len() - calls.len()) as u64;
        client.batch(&calls, &mut replies);
        self.so_far.keys += replies.iter().filter(|it| *it == Ok(Reply::Deleted)).count() as u64;
        let errors = replies.iter().filter_map(Result::err);
        errors.min_by_key(|it| !it.may_have_been_applied()).map_or(Ok(()), |it| Err(it.clone()))
    }
}

impl Client {
    /// Deletes every key that starts with `prefix`. An empty prefix gives [`Error::Setting`], since
    /// it is more often a mistake than a wish to [clear](Client::clear) the store.
    ///
    /// It is not atomic: each key is deleted on its own, at some moment during the call. Every key
    /// that was present at the start, and that nobody writes meanwhile, is gone when it returns. A
    /// key that is written meanwhile may stay or go. A key whose value is corrupt is deleted like
    /// any other.
    ///
    /// It reads the whole index and every key, whatever the prefix, a page at a time, and the
    /// deadline starts again for each page and each 64 deletes. It works in a full store. Once it has
    /// deleted a key, any failure is [`Error::MaybeApplied`], and calling it again deletes the rest.
    pub fn delete_prefix(&self, prefix: impl AsRef<[u8]>) -> Result<Deletion, Error> {
        Purge::of_prefix(prefix.as_ref())?.run(self)
    }

    /// Deletes every key, in the way of [`Client::delete_prefix`] and with its promises. The index
    /// keeps its size.
    pub fn clear(&self) -> Result<Deletion, Error> {
        Purge::of_all().run(self)
    }
}

impl AsyncClient {
    /// Like [`Client::delete_prefix`]. If the future is dropped, it stops after the page in hand.
    pub async fn delete_prefix(&self, prefix: impl AsRef<[u8]>) -> Result<Deletion, Error> {
        Purge::of_prefix(prefix.as_ref())?.run_async(self).await
    }

    /// Like [`Client::clear`]. If the future is dropped, it stops after the page in hand.
    pub async fn clear(&self) -> Result<Deletion, Error> {
        Purge::of_all().run_async(self).await
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use kv_server::{Config, Server};

    use super::*;

    #[test]
    fn a_failure_is_in_doubt_only_once_a_key_has_been_deleted() -> anyhow::Result<()> {
        let node = Server::start(Config::new(16 << 20).listen("127.0.0.1:0"))?;
        let client = Client::connect(node.address())?;
        (0..2000).try_for_each(|key| client.put(key.to_string(), "").map(drop))?;
        let late = client.with_timeout(Duration::ZERO);
        assert!(matches!(late.clear(), Err(Error::NotApplied(_))));

        let purge = Purge::of_all().step(&client)?;
        let deleted = purge.so_far.keys;
        let error = purge.run(&late).unwrap_err();
        assert!(error.may_have_been_applied(), "{error}");
        assert!(error.to_string().contains(&format!(" {deleted} keys are deleted")), "{error}");
        assert_eq!(client.clear()?.keys, 2000 - deleted);
        Ok(())
    }
}
