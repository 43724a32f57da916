//! The client's end of `shm`: one mapping, and lanes that run batches on it under their hazard
//! pointers.

use std::{
    fs::File,
    io,
    os::fd::AsFd,
    sync::{Arc, Mutex, Weak},
};

use layouts::{
    Geometry,
    control::{Access, Answer, Opening, Ticket, Welcome, WireError},
    lane::{LaneRequest, ShmRequest},
};
use rustix::event::PollFlags;

use super::socket;
use crate::{
    Batch, Buffers, ConnectError, Deadline, Direct, HazardPointers, LaneError, OutOfRange, Piece,
    Region, Span, Verb, Watcher,
    control::{self, OpenError, Peer, Place, time_left},
    fork::{self, CloseOnFork, Process},
    tickets::lock,
    wait,
};

/// A copy is shown to its watcher this much at a time, while that is in the CPU's nearest caches.
const PIECE_BYTES: usize = 16 << 10;
/// A READ of this much bypasses those caches, unless its buffers are in them.
const UNCACHED_BYTES: usize = 256 << 10;

/// This process's mappings, by their node's socket and access. A new one would fault on every page again.
/// They are weak, so that they do not keep a dead node's memory.
static MAPPINGS: Mutex<Vec<(Name, Weak<Region>)>> = Mutex::new(Vec::new());

/// The process is part of it, since the child of a fork inherits the list and not the mappings.
type Name = (String, Access, Process);

#[derive(Debug)]
pub(crate) struct ShmConnector {
    source: FileSource,
    ticket: Ticket,
    geometry: Geometry,
    region: Arc<Region>,
}

/// Where files are asked for.
#[derive(Debug)]
enum FileSource {
    /// The abstract socket, which only the node's network namespace has.
    Abstract(String),
    /// The Unix socket that the session came by.
    Session(Peer),
}

impl ShmConnector {
    pub(crate) fn new(
        node: &Peer,
        socket: &str,
        welcome: &Welcome,
        geometry: Geometry,
        deadline: &mut Deadline,
    ) -> Result<Self, ConnectError> {
        let source = match node.place {
            Place::Unix(_) => FileSource::Session(node.clone()),
            Place::Tcp(_) => FileSource::Abstract(socket.to_owned()),
        };
        let ticket = welcome.ticket;
        let name = (socket.to_owned(), welcome.admission.access, Process::current());
        let (_, file) = source.ask(ShmRequest::Region(ticket), deadline).map_err(explain)?;
        let region = fork::postponed(|| map_once(name, &file, geometry, welcome))
            .map_err(|why| ConnectError::Unusable(format!("cannot map the region: {why}")))?;
        Ok(Self { source, ticket, geometry, region })
    }

    pub(crate) fn open(&self, deadline: &mut Deadline) -> Result<ShmLane, OpenError> {
        let (lane, claim) = self.source.ask(ShmRequest::Lane(self.ticket), deadline)?;
        let hazards = HazardPointers::new(self.region.clone(), self.geometry, lane);
        Ok(ShmLane { hazards: hazards.ok_or(WireError::Malformed)?, fault: None, _claim: claim })
    }
}

fn map_once(
    name: Name,
    file: &File,
    geometry: Geometry,
    welcome: &Welcome,
) -> io::Result<Arc<Region>> {
    let mut mappings = lock(&MAPPINGS);
    mappings.retain(|(_, region)| region.strong_count() > 0);
    if let Some(known) = mappings.iter().filter(|it| it.0 == name).find_map(|it| it.1.upgrade()) {
        return Ok(known);
    }
    let region = Region::map(file, geometry.shape().region_bytes)?;
    let region = Arc::new(region.flushing(welcome.admission.flushes));
    mappings.push((name, Arc::downgrade(&region)));
    Ok(region)
}

fn explain(error: OpenError) -> ConnectError {
    match error {
        OpenError::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused => ConnectError::Unusable(
            "the node is on another host, or in another network namespace; from a container, mount the node's --socket and connect to that path".into(),
        ),
        other => other.into(),
    }
}

impl FileSource {
    fn ask(
        &self,
        request: ShmRequest,
        deadline: &mut Deadline,
    ) -> Result<(u32, CloseOnFork<File>), OpenError> {
        let socket: Box<dyn AsFd> = match (self, request) {
            (Self::Abstract(name), _) => {
                let socket = socket::connect(name, deadline)?;
                socket::send(&socket, &request, None)?;
                Box::new(socket)
            }
            (Self::Session(node), ShmRequest::Region(ticket)) => Box::new(control::enter(
                node,
                &Opening::Lane(ticket, LaneRequest::ShmRegion),
                deadline,
            )?),
            (Self::Session(node), ShmRequest::Lane(ticket)) => Box::new(control::enter(
                node,
                &Opening::Lane(ticket, LaneRequest::ShmLane),
                deadline,
            )?),
        };
        while !wait::for_one(&socket, PollFlags::IN, Some(time_left(deadline)?))? {}
        let (answer, file) = socket::receive::<Answer<u32>>(&socket)?;
        let lost =
            || io::Error::other("the node's file did not arrive; raise the limit on open files");
        Ok((answer.map_err(OpenError::refused)?, file.ok_or_else(lost)?))
    }
}

#[derive(Debug)]
pub(crate) struct ShmLane {
    hazards: HazardPointers,
    /// The verb that ended the lane, if it was not the node.
    fault: Option<OutOfRange>,
    /// While this is open, the node gives the hazard pointers to no other lane.
    _claim: CloseOnFork<File>,
}

impl ShmLane {
    #[inline(always)]
    pub(crate) fn hazards(&self) -> &HazardPointers {
        &self.hazards
    }

    #[inline(always)]
    fn region(&self) -> &Region {
        self.hazards.region()
    }

    #[inline(always)]
    pub(crate) fn run(&mut self, batch: &mut Batch) -> Result<(), LaneError> {
        batch.touches().iter().for_each(|it| self.region().touch(it.address, it.byte));
        if batch.changes_region() {
            return self.change(batch);
        }
        let (verbs, buffer) = batch.parts();
        let first_line = |verb: &Verb| self.region().prefetch(verb.target().0, 64);
        verbs.iter().for_each(first_line);
        let read = self.region().carry_out(verbs, buffer);
        self.region().flush(verbs);
        match read {
            Ok(()) if !self.hazards.is_revoked() => Ok(()),
            read => Err(self.end(false, read.err())),
        }
    }

    #[inline(always)]
    fn change(&mut self, batch: &mut Batch) -> Result<(), LaneError> {
        self.check_writable()?;
        let (mut verbs, buffer) = batch.parts();
        let mut outcome = self.region().check(verbs);
        let mut began = false;
        while outcome.is_ok() && !verbs.is_empty() {
            let (part, rest) = verbs.split_at(self.hazards.publish(verbs));
            if self.hazards.is_revoked() {
                break;
            }
            outcome = self.region().carry_out(part, buffer);
            self.region().flush(part);
            (verbs, began) = (rest, true);
        }
        self.hazards.clear();
        match outcome {
            Ok(()) if verbs.is_empty() && !self.hazards.is_revoked() => Ok(()),
            _ => {
                let refused = verbs.iter().filter(|it| it.is_swap()).count();
                batch.refuse_last_swaps(refused);
                Err(self.end(began, outcome.err()))
            }
        }
    }

    pub(crate) fn run_direct(
        &mut self,
        direct: &mut Direct<'_, '_>,
        watcher: &mut Watcher<'_>,
    ) -> Result<(), LaneError> {
        if direct.writes() {
            self.check_writable()?;
        }
        let (region, mut began, mut outcome) = (self.region(), false, Ok(()));
        let is_uncached = !direct.writes() && !direct.is_cached && direct.bytes() >= UNCACHED_BYTES;
        for Piece { address, buffer, range } in direct.pieces(PIECE_BYTES) {
            let span = Span { offset: 0, bytes: range.len() as u32 };
            let verb = [Verb::Write { address, span }];
            outcome = match &mut direct.buffers {
                Buffers::Read(all) if is_uncached => {
                    region.read_past_cache(address, &mut all[buffer][range.clone()], &mut *watcher)
                }
                Buffers::Read(all) => region.read(address, &mut all[buffer][range.clone()]),
                Buffers::Write(all) => {
                    self.hazards.publish(&verb);
                    if self.hazards.is_revoked() {
                        break;
                    }
                    began = true;
                    region.write(address, &all[buffer][range.clone()])
                }
            };
            if outcome.is_err() {
                break;
            }
            region.flush(&verb);
            if !is_uncached {
                watcher(&direct.buffer(buffer)[range]);
            }
        }
        if direct.writes() {
            self.hazards.clear();
        }
        match outcome {
            Ok(()) if !self.hazards.is_revoked() => Ok(()),
            _ => Err(self.end(began, outcome.err())),
        }
    }

    #[inline(always)]
    fn check_writable(&self) -> Result<(), LaneError> {
        let refusal = || LaneError::Refused(layouts::tcp::Refusal::ReadOnly.to_string().into());
        self.region().is_writable().then_some(()).ok_or_else(refusal)
    }

    #[cold]
    fn end(&mut self, changed_region: bool, fault: Option<OutOfRange>) -> LaneError {
        if fault.is_none() && self.hazards.is_suspended() {
            return LaneError::Suspended;
        }
        // The flag that every batch checks anyway also keeps a lane ended after a fault.
        if self.region().is_writable() {
            self.hazards.revoke();
        }
        self.fault = self.fault.or(fault);
        let why = self.fault.map(|fault| fault.to_string());
        LaneError::midway(
            changed_region,
            why.as_deref().unwrap_or("the node has fenced this client"),
        )
    }
}
