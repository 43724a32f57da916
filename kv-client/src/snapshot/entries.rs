//! Reads a snapshot entry by entry, and checks it.

use std::io::Read;

use layouts::snapshot::{EntryHead, Packing};

use super::{Error, Summary, blocks::Reader};

/// The keys of a snapshot, in order.
#[derive(Debug)]
pub struct Entries<R> {
    reader: Reader<R>,
    key: Vec<u8>,
    /// How much of the current entry's value has not been taken.
    value_left: usize,
    packing: Vec<u8>,
}

impl<R: Read> Entries<R> {
    /// Reads the file's header.
    pub fn new(input: R) -> Result<Self, Error> {
        let reader = Reader::new(input)?;
        Ok(Self { reader, key: Vec::new(), value_left: 0, packing: Vec::new() })
    }

    /// Goes on to the next key. Do not ask again once there is none.
    pub fn next_head(&mut self) -> Result<Option<EntryHead>, Error> {
        self.take_value(self.value_left, |_| {})?;
        while self.reader.has_more()? {
            let (mut head, mut filled) = ([0; EntryHead::BYTES], 0);
            self.reader.take(EntryHead::BYTES, |part| {
                head[filled..][..part.len()].copy_from_slice(part);
                filled += part.len();
            })?;
            let head = EntryHead::parse(&head)
                .ok_or_else(|| self.reader.damage("an entry's lengths are impossible"))?;
            self.key.clear();
            self.reader.take(head.key_bytes, |part| self.key.extend_from_slice(part))?;
            if head.expiry != Packing::EXPIRY || self.key != Packing::KEY {
                self.value_left = head.value_bytes;
                return Ok(Some(head));
            }
            self.reader.take(head.value_bytes, |part| self.packing.extend_from_slice(part))?;
        }
        Ok(None)
    }

    /// The current entry's key.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// Passes the next `bytes` of its value on, in stretches. Panics if it has fewer.
    pub fn take_value(&mut self, bytes: usize, out: impl FnMut(&[u8])) -> Result<(), Error> {
        self.value_left = self.value_left.checked_sub(bytes).expect("the value has that many");
        self.reader.take(bytes, out)
    }

    /// The hint that the snapshot has had so far, if any.
    pub fn packing(&self) -> Option<Packing> {
        Packing::parse(&self.packing)
    }

    /// How much has been read.
    pub fn offset(&self) -> u64 {
        self.reader.offset()
    }
}

/// Reads a snapshot to its end, and checks all of it.
pub fn verify(input: impl Read) -> Result<Summary, Error> {
    let (mut entries, mut keys) = (Entries::new(input)?, 0);
    while entries.next_head()?.is_some() {
        keys += 1;
    }
    Ok(Summary { keys, bytes: entries.offset(), ..Summary::default() })
}
