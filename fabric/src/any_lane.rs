//! A client's lane, over whichever transport its connector has.

use std::{future::ready, task::Poll};

#[cfg(all(feature = "rdma", target_os = "linux"))]
use crate::rdma::{ClientLane, Stripes};
#[cfg(target_os = "linux")]
use crate::shm::ShmLane;
use crate::{
    Batch, Deadline, Direct, HazardPointers, Lane, LaneError, Transport, Watcher,
    tcp::{Streaming, TcpLane},
};

/// A lane over any transport. Its [`Lane`] calls block, and return futures that are ready.
///
/// It adds only the choice of transport at run time, by a `match` and with no virtual call.
#[derive(Debug)]
pub struct AnyLane(pub(crate) Kind);

#[derive(Debug)]
#[repr(u8)]
pub(crate) enum Kind {
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    Rdma(Box<ClientLane>),
    #[cfg(target_os = "linux")]
    Shm(ShmLane),
    Tcp(TcpLane),
}

/// A [`Direct`] that is under way. Dropping it gives the copy up. It must not be leaked, or a card
/// would go on using the buffers.
#[derive(Debug)]
pub struct Copying<'a, 'b, 'c>(CopyKind<'a, 'b, 'c>);

#[derive(Debug)]
enum CopyKind<'a, 'b, 'c> {
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    Rdma(Stripes<'a, 'b, 'c>),
    #[cfg(target_os = "linux")]
    Shm(&'a mut ShmLane, &'a mut Direct<'b, 'c>),
    Tcp(Streaming<'a, 'b, 'c>),
}

impl Copying<'_, '_, '_> {
    /// Goes on until it has ended. After [`LaneError::TimedOut`] it can go on again.
    pub fn advance(
        &mut self,
        watcher: &mut Watcher<'_>,
        deadline: &mut Deadline,
    ) -> Result<(), LaneError> {
        match &mut self.0 {
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            CopyKind::Rdma(it) => it.advance(watcher, deadline),
            #[cfg(target_os = "linux")]
            CopyKind::Shm(lane, direct) => lane.run_direct(direct, watcher),
            CopyKind::Tcp(it) => it.advance(watcher, deadline),
        }
    }

    /// Gives up one that is late, and says what has become of its lane.
    pub fn give_up(self) -> LaneError {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let CopyKind::Rdma(mut it) = self.0 {
            return it.give_up();
        }
        LaneError::TimedOut
    }
}

impl AnyLane {
    /// Readies a copy, if the lane can reach its buffers. See [`Lane::run_direct`].
    #[cfg_attr(not(all(feature = "rdma", target_os = "linux")), expect(unused_variables))]
    pub fn begin_copy<'a, 'b, 'c>(
        &'a mut self,
        direct: &'a mut Direct<'b, 'c>,
        deadline: &mut Deadline,
    ) -> Option<Copying<'a, 'b, 'c>> {
        Some(Copying(match &mut self.0 {
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(lane) => CopyKind::Rdma(lane.begin_copy(direct, deadline)?),
            #[cfg(target_os = "linux")]
            Kind::Shm(lane) => CopyKind::Shm(lane, direct),
            Kind::Tcp(lane) => CopyKind::Tcp(Streaming::new(lane, direct)?),
        }))
    }

    /// Whether it has failed because its card could not reach the node's.
    pub fn has_lost_path(&self) -> bool {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let Kind::Rdma(lane) = &self.0 {
            return lane.has_lost_path();
        }
        false
    }

    /// Whether it keeps a device open that has been removed. The driver may be waiting for that.
    pub fn holds_removed_device(&self) -> bool {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let Kind::Rdma(lane) = &self.0 {
            return lane.holds_removed_device();
        }
        false
    }

    /// Whether it is of no more use: the node has destroyed its end, or its device has been removed.
    pub fn is_dead(&self) -> bool {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let Kind::Rdma(lane) = &self.0 {
            return lane.holds_removed_device() || lane.is_closed();
        }
        false
    }

    /// Its transport.
    pub fn transport(&self) -> Transport {
        match self.0 {
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(_) => Transport::Rdma,
            #[cfg(target_os = "linux")]
            Kind::Shm(_) => Transport::Shm,
            Kind::Tcp(_) => Transport::Tcp,
        }
    }

    /// Like [`Lane::run`], but where it can, it leaves the batch in flight for [`Self::resume`].
    pub fn post(&mut self, batch: &mut Batch) -> Poll<Result<(), LaneError>> {
        let posted = match &mut self.0 {
            #[cfg(target_os = "linux")]
            Kind::Shm(lane) => lane.run(batch),
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(lane) => lane.post(batch),
            Kind::Tcp(lane) => lane.post(batch),
        };
        if posted == Err(LaneError::TimedOut) { Poll::Pending } else { Poll::Ready(posted) }
    }

    /// Waits for the batch that was posted, which must not have been touched since. After
    /// [`LaneError::TimedOut`] it can be resumed again, or settled.
    pub fn resume(&mut self, batch: &mut Batch, deadline: &mut Deadline) -> Result<(), LaneError> {
        match &mut self.0 {
            #[cfg(target_os = "linux")]
            Kind::Shm(_) => Ok(()),
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(lane) => lane.resume(batch, deadline),
            Kind::Tcp(lane) => lane.resume(batch, deadline),
        }
    }

    #[inline(always)]
    fn run_now(&mut self, batch: &mut Batch, deadline: &mut Deadline) -> Result<(), LaneError> {
        match &mut self.0 {
            #[cfg(target_os = "linux")]
            Kind::Shm(lane) => lane.run(batch),
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(lane) => lane.run(batch, deadline),
            Kind::Tcp(lane) => lane.run(batch, deadline),
        }
    }
}

impl Lane for AnyLane {
    #[inline(always)]
    fn mapping(&self) -> Option<&HazardPointers> {
        #[cfg(target_os = "linux")]
        if let Kind::Shm(lane) = &self.0 {
            return Some(lane.hazards()).filter(|it| !it.region().flushes());
        }
        None
    }

    #[inline(always)]
    fn run(
        &mut self,
        batch: &mut Batch,
        deadline: &mut Deadline,
    ) -> impl Future<Output = Result<(), LaneError>> {
        ready(self.run_now(batch, deadline))
    }

    #[cfg(all(feature = "rdma", target_os = "linux"))]
    #[inline(always)]
    fn has_registered_memory(&self) -> bool {
        matches!(&self.0, Kind::Rdma(lane) if lane.areas.additions() > 0)
    }

    #[cfg(all(feature = "rdma", target_os = "linux"))]
    fn is_registered(&self, buffer: &[u8]) -> bool {
        matches!(&self.0, Kind::Rdma(lane) if lane.areas.holding(buffer).is_some())
    }

    fn settle(&mut self, deadline: &mut Deadline) -> impl Future<Output = Result<(), LaneError>> {
        ready(match &mut self.0 {
            #[cfg(target_os = "linux")]
            Kind::Shm(_) => Ok(()),
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(lane) => lane.settle(deadline),
            Kind::Tcp(lane) => lane.settle(deadline),
        })
    }
}
