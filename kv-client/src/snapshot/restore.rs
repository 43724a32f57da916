//! Checks a snapshot, and loads one.

use std::io::{Read, Seek, SeekFrom};

use layouts::snapshot::EntryHead;

use super::{Error, Summary, blocks::Reader};
use crate::{Call, Client, Replies};

/// Entries are gathered up to either of these, and then put in one batch.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_ENTRIES: usize = 1024;

fn next_head(reader: &mut Reader<impl Read>) -> Result<Option<EntryHead>, Error> {
    if !reader.has_more()? {
        return Ok(None);
    }
    let (mut head, mut filled) = ([0; EntryHead::BYTES], 0);
    reader.take(EntryHead::BYTES, |part| {
        head[filled..][..part.len()].copy_from_slice(part);
        filled += part.len();
    })?;
    EntryHead::parse(&head)
        .map(Some)
        .ok_or_else(|| reader.damage("an entry's lengths are impossible"))
}

/// Reads a snapshot to its end, and checks all of it.
pub fn verify(input: impl Read) -> Result<Summary, Error> {
    let (mut reader, mut keys) = (Reader::new(input)?, 0);
    while let Some(head) = next_head(&mut reader)? {
        reader.take(head.key_bytes + head.value_bytes, |_| {})?;
        keys += 1;
    }
    Ok(Summary { keys, bytes: reader.offset(), ..Summary::default() })
}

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
        let (mut reader, mut summary) = (Reader::new(input)?, Summary::default());
        let (mut heads, mut bytes) = (Vec::new(), Vec::new());
        loop {
            let has_more = gather(&mut reader, &mut heads, &mut bytes);
            match self.put_all(&heads, &bytes, &mut summary).and(has_more) {
                Ok(true) => {}
                Ok(false) => return Ok(Summary { bytes: reader.offset(), ..summary }),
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
    reader: &mut Reader<impl Read>,
    heads: &mut Vec<EntryHead>,
    bytes: &mut Vec<u8>,
) -> Result<bool, Error> {
    heads.clear();
    bytes.clear();
    while heads.len() < BATCH_ENTRIES && bytes.len() < BATCH_BYTES {
        let Some(head) = next_head(reader)? else { return Ok(false) };
        reader.take(head.key_bytes + head.value_bytes, |part| bytes.extend_from_slice(part))?;
        heads.push(head);
    }
    Ok(true)
}
