//! Writes a snapshot.

use std::{
    io::{self, Write},
    ops::ControlFlow,
};

use layouts::{
    Moment,
    snapshot::{EntryHead, MAX_BLOCK_BYTES, Packing},
};

use super::{Error, Summary, blocks::Writer};
use crate::{
    Call, Client,
    api::Cursor,
    protocol::{
        inspect::Export,
        op::{Outcome, Sink},
    },
};

impl Client {
    /// Writes a snapshot while others go on. To replace a file safely, pass a
    /// [`Replacement`](super::Replacement).
    ///
    /// Each key that is present throughout is in it once, with a value that it had meanwhile. It
    /// holds one page's small records, or one larger value, at a time. `progress` is told how much
    /// is done, from 0 to 1, and may end it.
    pub fn dump(
        &self,
        out: impl Write,
        progress: impl FnMut(f64) -> ControlFlow<()>,
    ) -> Result<Summary, Error> {
        self.dump_with_packing(out, None, progress)
    }

    /// For a node, which can see how its keys lie in its region.
    #[doc(hidden)]
    pub fn dump_with_packing(
        &self,
        out: impl Write,
        packing: Option<&Packing>,
        mut progress: impl FnMut(f64) -> ControlFlow<()>,
    ) -> Result<Summary, Error> {
        let (mut out, mut summary) = (Writer::new(out)?, Summary::default());
        for part in packing.map(Packing::encode).unwrap_or_default().chunks(MAX_BLOCK_BYTES) {
            add_entry(&mut out, Packing::KEY, part, Packing::EXPIRY)?;
        }
        let (mut cursor, mut page, mut value) = (Cursor::START, Export::default(), Vec::new());
        while !cursor.has_ended() {
            let mut check =
                |at: &Cursor| progress(at.progress()).continue_value().ok_or(Error::Cancelled);
            cursor.export(self, &mut page)?;
            out.add(&page.entries)?;
            summary.keys += page.count;
            summary.corrupt_keys += page.damaged;
            for key in &page.unread {
                match self.read_with_expiry(key, &mut value) {
                    Ok(Some(expiry)) => {
                        add_entry(&mut out, key, &value, expiry)?;
                        summary.keys += 1;
                    }
                    Ok(None) => {}
                    Err(crate::Error::Corrupt(_)) => summary.corrupt_keys += 1,
                    Err(error) => return Err(error.into()),
                }
                check(&cursor)?;
            }
            check(&cursor)?;
        }
        Ok(Summary { bytes: out.finish()?, ..summary })
    }

    fn read_with_expiry(
        &self,
        key: &[u8],
        value: &mut Vec<u8>,
    ) -> Result<Option<Moment>, crate::Error> {
        value.clear();
        let outcome = self.single(Call::get(key), Sink::new(value))?;
        Ok(if let Outcome::Value(.., expiry) = outcome { Some(expiry) } else { None })
    }
}

fn add_entry(
    out: &mut Writer<impl Write>,
    key: &[u8],
    value: &[u8],
    expiry: Moment,
) -> io::Result<()> {
    let head = EntryHead { key_bytes: key.len(), value_bytes: value.len(), expiry };
    [&head.encode(), key, value].iter().try_for_each(|it| out.add(it))
}
