//! The node's ends of one client's lanes. Destroying a queue pair can wait a millisecond for the
//! card's firmware, so the event loop only sets and reads atomics here.

use std::{
    error::Error,
    net::Shutdown,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use rustix::event::{PollFd, PollFlags};

use super::{barrier::visit_every_cpu, choice::Gid, served_port::NodeEnd};
use crate::{
    atomics::{Atomics, LanePermit},
    control::Stream,
    tickets::{check_lane_count, lock},
    wait,
};

#[derive(Default)]
pub struct ServedLanes {
    open: Mutex<Vec<Served>>,
    /// The lanes that the client may be able to use, those that are being destroyed included.
    usable: Arc<AtomicUsize>,
    is_fenced: AtomicBool,
    /// Whether the lanes have lost their rights. It changes only under the lock of `open`.
    is_suspended: AtomicBool,
}

/// The fields are dropped in order, so the queue pair is gone before anyone is told that it is.
struct Served {
    end: NodeEnd,
    _permit: Option<LanePermit>,
    notice: Notice,
}

/// Tells the client, and a fence, that a lane has ended.
struct Notice {
    /// The client closes this when it drops the lane.
    setup_stream: Arc<Stream>,
    usable: Arc<AtomicUsize>,
}

impl Drop for Notice {
    fn drop(&mut self) {
        self.setup_stream.shut(Shutdown::Both);
        self.usable.fetch_sub(1, SeqCst);
    }
}

impl ServedLanes {
    /// Takes a lane that its client cannot use yet, and makes it usable.
    ///
    /// A fence or a withdrawal of the card first sets its flag, and then closes the lanes under this
    /// lock. So either it finds this lane, or this finds the flag.
    pub fn admit(
        &self,
        end: NodeEnd,
        setup_stream: &Arc<Stream>,
        atomics: &Arc<Atomics>,
        is_still_served: impl FnOnce() -> bool,
    ) -> Result<(), Box<dyn Error>> {
        let mut open = lock(&self.open);
        check_lane_count(open.len())?;
        let permit = end.may_swap().then(|| atomics.permit_lane());
        if permit.as_ref().is_some_and(Option::is_none) || !is_still_served() {
            return Err("its card has just stopped serving".into());
        }
        // The count rises before the flag is read, so that a fence which finds no lane has been seen.
        self.usable.fetch_add(1, SeqCst);
        let notice = Notice { setup_stream: setup_stream.clone(), usable: self.usable.clone() };
        let served = Served { end, _permit: permit.flatten(), notice };
        if self.is_fenced.load(SeqCst) {
            return Err("the session has ended; connect again".into());
        }
        if self.is_suspended() && !served.end.set_suspended(true) {
            return Err("the session is suspended; try again".into());
        }
        served.end.accept()?;
        open.push(served);
        Ok(())
    }

    /// Admits no more lanes. The fence is in force after [`Self::close_all`].
    pub fn begin_fence(&self) {
        self.is_fenced.store(true, SeqCst);
    }

    /// Takes the rights of every lane away, or gives them back. A lane for which that cannot be done
    /// is closed. Once this has returned, no request of a suspended client is under way.
    pub fn set_suspended(&self, is_suspended: bool) {
        let mut open = lock(&self.open);
        open.retain(|it| it.end.set_suspended(is_suspended));
        if is_suspended && open.iter().any(|it| it.end.is_emulated) && visit_every_cpu().is_err() {
            open.clear();
        }
        self.is_suspended.store(is_suspended, SeqCst);
    }

    pub fn is_suspended(&self) -> bool {
        self.is_suspended.load(SeqCst)
    }

    pub fn is_empty(&self) -> bool {
        self.usable.load(SeqCst) == 0
    }

    pub fn close_all(&self) {
        lock(&self.open).clear();
    }

    /// Closes those whose GID the port no longer has.
    pub fn close_all_but(&self, gids: &[Gid]) {
        lock(&self.open).retain(|it| gids.contains(&it.end.gid));
    }

    /// Closes those that the client has dropped.
    pub fn close_unwanted(&self) {
        let mut open = lock(&self.open);
        let streams = open.iter().map(|it| PollFd::new(&*it.notice.setup_stream, PollFlags::IN));
        let mut streams = Vec::from_iter(streams);
        if !streams.is_empty()
            && wait::for_any(&mut streams, Some(Duration::ZERO)).is_ok_and(|it| it)
        {
            let mut is_wanted =
                Vec::from_iter(streams.iter().map(|it| it.revents().is_empty())).into_iter();
            open.retain(|_| is_wanted.next() == Some(true));
        }
    }
}
