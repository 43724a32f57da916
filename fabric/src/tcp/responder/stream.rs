//! Serves a stream, whose data goes straight between the socket and the region.
//!
//! The hazard: a suspension comes in the middle of one. A WRITE then stores no more, as the flag is
//! checked before each system call. A READ goes on, and its status says that its data means nothing.

use std::{
    io::{self, IoSliceMut},
    ops::Range,
    sync::atomic::Ordering::SeqCst,
};

use layouts::{
    Address,
    control::Access,
    tcp::{HEADER_BYTES, Refusal, Reply, Request},
};

use super::{End, Responder};
use crate::{Region, tcp::request::StreamPlan};

impl Responder {
    /// Carries out the stream whose start is the first `filled` bytes of the buffer. Returns where in
    /// the buffer its status is.
    pub(super) fn stream(&mut self, request: Request, filled: usize) -> Result<Range<usize>, End> {
        let plan = StreamPlan::read(&self.buffer[request.list()]).ok_or(Refusal::Malformed)?;
        let (region, early) = (&self.service.region, request.list().end..filled);
        if early.len() as u64 > if plan.writes { plan.bytes() } else { 0 } {
            return Err(Refusal::Malformed.into());
        } else if plan.writes && self.access == Access::Read {
            return Err(Refusal::ReadOnly.into());
        } else if !plan.extents.iter().all(|it| region.holds(it.0, it.1.into())) {
            return Err(Refusal::OutOfRange.into());
        }
        let is_done = if plan.writes { self.store(plan, early)? } else { self.load(plan)? };
        let status = if is_done { Reply::Done(0) } else { Reply::Suspended };
        self.buffer[..HEADER_BYTES].copy_from_slice(&status.encode());
        Ok(0..HEADER_BYTES)
    }

    /// False if the session is suspended.
    fn load(&mut self, mut plan: StreamPlan) -> io::Result<bool> {
        while !plan.extents.is_empty() {
            // A refusal would be taken for data.
            if self.flags.revoked.load(SeqCst) {
                return Err(io::Error::other(Refusal::Fenced));
            }
            let region = &self.service.region;
            #[cfg(target_os = "linux")]
            let lent = self.stream.lend_from(region, &plan.extents);
            #[cfg(not(target_os = "linux"))]
            let lent = None;
            match lent.unwrap_or_else(|| self.stream.send_from(region, &plan.extents))? {
                0 => self.await_room()?,
                sent => plan.advance(sent, |address, bytes| flush(region, address, bytes)),
            }
        }
        Ok(!self.flags.suspended.load(SeqCst))
    }

    /// `early` is the data that came with the list. False if the session is suspended.
    fn store(&mut self, mut plan: StreamPlan, mut early: Range<usize>) -> Result<bool, End> {
        let mut is_done = true;
        while !plan.extents.is_empty() {
            let received = self.while_busy(|this, is_suspended| {
                let region = &this.service.region;
                is_done &= !is_suspended;
                let received = match plan.extents[0] {
                    // A refusal would say that nothing has been stored.
                    _ if this.flags.revoked.load(SeqCst) => {
                        return Err(io::Error::other(Refusal::Fenced).into());
                    }
                    (address, bytes) if !early.is_empty() => {
                        let data = &this.buffer[early.clone()][..early.len().min(bytes as usize)];
                        if is_done {
                            region.write(address, data).map_err(io::Error::other)?;
                        }
                        early.start += data.len();
                        data.len()
                    }
                    _ if is_done => this.stream.receive_into(region, &plan.extents)?,
                    _ => {
                        let bytes = this.buffer.len().min(plan.bytes() as usize);
                        this.stream.receive(&mut [IoSliceMut::new(&mut this.buffer[..bytes])])?
                    }
                };
                plan.advance(received, |address, bytes| flush(region, address, bytes));
                Ok::<_, End>(received)
            })?;
            match received {
                0 => self.await_data()?,
                _ => self.spinner.arrived(),
            }
        }
        Ok(is_done)
    }
}

fn flush(region: &Region, address: Address, bytes: u32) {
    if region.flushes() {
        region.write_back([(address, bytes.into())]);
    }
}
