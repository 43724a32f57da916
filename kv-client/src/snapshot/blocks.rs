//! A stream of bytes in checksummed blocks.

use std::io::{self, Read, Write};

use layouts::snapshot::{self, Chain, FORMAT_VERSION, HEADER_BYTES, MAX_BLOCK_BYTES};

use super::Error;

pub struct Writer<W> {
    out: W,
    chain: Chain,
    block: Vec<u8>,
    written: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(mut out: W) -> io::Result<Self> {
        out.write_all(&snapshot::header())?;
        Ok(Self { out, chain: Chain::default(), block: Vec::new(), written: HEADER_BYTES as u64 })
    }

    pub fn add(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(MAX_BLOCK_BYTES - self.block.len()));
            self.block.extend_from_slice(part);
            if self.block.len() == MAX_BLOCK_BYTES {
                self.end_block()?;
            }
        }
        Ok(())
    }

    fn end_block(&mut self) -> io::Result<()> {
        self.out.write_all(&self.chain.link(&self.block))?;
        self.out.write_all(&self.block)?;
        self.written += (HEADER_BYTES + self.block.len()) as u64;
        self.block.clear();
        Ok(())
    }

    /// Returns the length of the whole.
    pub fn finish(mut self) -> io::Result<u64> {
        if !self.block.is_empty() {
            self.end_block()?;
        }
        self.end_block()?;
        self.out.flush().map(|()| self.written)
    }
}

#[derive(Debug)]
pub struct Reader<R> {
    input: R,
    chain: Chain,
    block: Vec<u8>,
    taken: usize,
    /// Where the block starts, and where the next does.
    offsets: (u64, u64),
}

impl<R: Read> Reader<R> {
    pub fn new(input: R) -> Result<Self, Error> {
        let mut this =
            Self { input, chain: Chain::default(), block: Vec::new(), taken: 0, offsets: (0, 0) };
        this.fill(HEADER_BYTES)?;
        this.taken = this.block.len();
        match snapshot::version(&this.block) {
            Some(FORMAT_VERSION) => Ok(this),
            Some(0) | None => Err(Error::NotASnapshot),
            Some(newer) => Err(Error::Newer(newer)),
        }
    }

    pub fn damage(&self, why: &'static str) -> Error {
        Error::Damaged { offset: self.offsets.0, why }
    }

    /// How much has been read.
    pub fn offset(&self) -> u64 {
        self.offsets.1
    }

    /// Says whether there were that many.
    fn fill(&mut self, bytes: usize) -> io::Result<bool> {
        self.block.clear();
        self.block.reserve(bytes);
        self.offsets.1 +=
            self.input.by_ref().take(bytes as u64).read_to_end(&mut self.block)? as u64;
        Ok(self.block.len() == bytes)
    }

    /// Whether there is more. Do not ask again once there is none.
    pub fn has_more(&mut self) -> Result<bool, Error> {
        if self.taken < self.block.len() {
            return Ok(true);
        }
        const CUT: &str = "it is cut short";
        (self.offsets.0, self.taken) = (self.offsets.1, 0);
        self.fill(HEADER_BYTES)?;
        let header = *self.block.first_chunk().ok_or(self.damage(CUT))?;
        let bytes = Chain::payload_bytes(&header).ok_or(self.damage("a block is too long"))?;
        self.fill(bytes)?.then_some(()).ok_or(self.damage(CUT))?;
        if self.chain.link(&self.block) != header {
            return Err(self.damage("a block fails its checksum"));
        }
        if bytes == 0 && self.fill(1)? {
            self.offsets.0 += HEADER_BYTES as u64;
            return Err(self.damage("there are bytes after its end"));
        }
        Ok(bytes > 0)
    }

    /// Passes the next `bytes` on, in stretches.
    pub fn take(&mut self, mut bytes: usize, mut out: impl FnMut(&[u8])) -> Result<(), Error> {
        while bytes > 0 {
            self.has_more()?.then_some(()).ok_or_else(|| self.damage("it ends within an entry"))?;
            let step = bytes.min(self.block.len() - self.taken);
            out(&self.block[self.taken..][..step]);
            (self.taken, bytes) = (self.taken + step, bytes - step);
        }
        Ok(())
    }
}
