//! Loads a snapshot through a client.

use std::io::{Read, Seek, SeekFrom};

use layouts::snapshot::EntryHead;

use super::{Entries, Error, Summary, verify};
use crate::{Call, Client, Replies};

/// Entries are gathered up to either of these, and then put in one batch.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_ENTRIES: usize = 1024;

impl Client {
    /// Checks all of a snapshot, and only then puts its keys, with new versions and their old expiry
    /// times. Other keys stay as they are.
    pub fn restore(&self, mut input: impl Read + Seek) -> Result<Summary, Error> {
        let start = input.stream_position()?;
        verify(&mut input)?;
        input.seek(SeekFrom::Start(start))?;
        self.restore_unchecked(input)
    }

    /// Like [`Client::restore`] in one pass, so that it loads the keys before any damage.
    pub fn restore_unchecked(&self, input: impl Read) -> Result<Summary, Error> {
        let (mut entries, mut summary) = (Entries::new(input)?, Summary::default());
        let (mut heads, mut bytes) = (Vec::new(), Vec::new());
        loop {
            let has_more = gather(&mut entries, &mut heads, &mut bytes);
            match self.put_all(&heads, &bytes, &mut summary).and(has_more) {
                Ok(true) => {}
                Ok(false) => return Ok(Summary { bytes: entries.offset(), ..summary }),
                Err(cause) => {
                    return Err(Error::Partial { keys: summary.keys, cause: cause.into() });
                }
            }
        }
    }

    fn put_all(
        &self,
        heads: &[EntryHead],
        mut bytes: &[u8],
        summary: &mut Summary,
    ) -> Result<(), Error> {
        let (now, mut replies) =
            (self.with_worker(|it| Ok(it.session().clock.now()))?, Replies::default());
        let calls = heads.iter().filter_map(|head| {
            let (key, value) =
                (bytes.split_off(..head.key_bytes)?, bytes.split_off(..head.value_bytes)?);
            (head.expiry > now).then(|| Call::put(key, value).until(head.expiry))
        });
        self.with_ttl(None).batch(&calls.collect::<Vec<_>>(), &mut replies);
        summary.keys += replies.iter().flatten().count() as u64;
        summary.expired_keys += (heads.len() - replies.len()) as u64;
        replies.iter().try_for_each(|reply| reply.map(drop).map_err(|error| error.clone().into()))
    }
}

/// Reads the next batch, of which only whole entries get a head. Says whether there may be more.
fn gather(
    entries: &mut Entries<impl Read>,
    heads: &mut Vec<EntryHead>,
    bytes: &mut Vec<u8>,
) -> Result<bool, Error> {
    heads.clear();
    bytes.clear();
    while heads.len() < BATCH_ENTRIES && bytes.len() < BATCH_BYTES {
        let Some(head) = entries.next_head()? else { return Ok(false) };
        bytes.extend_from_slice(entries.key());
        entries.take_value(head.value_bytes, |part| bytes.extend_from_slice(part))?;
        heads.push(head);
    }
    Ok(true)
}
