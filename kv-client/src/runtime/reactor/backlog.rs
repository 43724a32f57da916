//! Jobs of one kind that wait for a thread, and the rule that says which may start.
//!
//! The hazard is that every thread ends up waiting for one node, or for memory. So a job that has been
//! put off is parked with the others that have its holdup, and those get one thread between them. A
//! thread that waits all the same is replaced, up to a fixed number.
//!
//! A time here is the time since any fixed moment. Nothing reads a clock, so the simulator runs this code.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use crate::protocol::op::Holdup;

/// One of a backlog's queues: that of a holdup, or with none that of the jobs not yet tried.
pub type Source = Option<Holdup>;

/// A job that a thread has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

struct Running {
    ticket: Ticket,
    waits_for: Source,
    since: Duration,
}

pub struct Backlog<T> {
    /// No queue is empty.
    queues: BTreeMap<Source, VecDeque<T>>,
    /// When each holdup that is backing off may be tried again.
    pauses: BTreeMap<Holdup, Duration>,
    running: Vec<Running>,
    /// How many jobs may run that do not wait.
    width: usize,
    /// After this long, a job counts as one that waits though it has not said so.
    patience: Duration,
    last_ticket: u64,
}

impl<T> Backlog<T> {
    pub fn new(width: usize, patience: Duration) -> Self {
        let (queues, pauses, running) = Default::default();
        Self { queues, pauses, running, width, patience, last_ticket: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.queues.is_empty() && self.running.is_empty()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn push(&mut self, source: Source, job: T) {
        self.queues.entry(source).or_default().push_back(job);
    }

    pub fn push_front(&mut self, source: Source, job: T) {
        self.queues.entry(source).or_default().push_front(job);
    }

    pub fn pop(&mut self, source: Source) -> Option<T> {
        let queue = self.queues.get_mut(&source)?;
        let job = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(&source);
        }
        job
    }

    /// The first job of each queue.
    pub fn heads(&self) -> impl Iterator<Item = (Source, &T)> {
        self.queues.iter().filter_map(|(&source, it)| Some((source, it.front()?)))
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.queues.values().flatten()
    }

    pub fn extract(&mut self, test: impl Fn(&T) -> bool) -> Vec<(Source, T)> {
        let mut taken = Vec::new();
        self.queues.retain(|&source, queue| {
            let mut all = Vec::from(std::mem::take(queue));
            taken.extend(all.extract_if(.., |it| test(it)).map(|it| (source, it)));
            *queue = all.into();
            !queue.is_empty()
        });
        taken
    }

    /// Starts nothing from a holdup's queue before some time.
    pub fn pause(&mut self, holdup: Holdup, now: Duration, time: Duration) {
        self.pauses.retain(|_, until| *until > now);
        self.pauses.insert(holdup, now + time);
    }

    /// Ends such a pause by some time. Says whether it was longer.
    pub fn cap_pause(&mut self, holdup: Holdup, latest: Duration) -> bool {
        self.pauses.get_mut(&holdup).filter(|it| **it > latest).map(|it| *it = latest).is_some()
    }

    /// When a job of this queue may start. None if a running job must first end, or say that it waits.
    pub fn start_time(&self, source: Source) -> Option<Duration> {
        // The last thread is kept for the jobs that have no holdup.
        let most = 2 * self.width + 1 + usize::from(source.is_none());
        (self.running.len() < most).then_some(())?;
        let mut rivals = self.running.iter().filter(|it| it.waits_for == source);
        match source {
            Some(holdup) => rivals
                .next()
                .is_none()
                .then(|| self.pauses.get(&holdup).copied().unwrap_or_default()),
            // They are in the order of their starts.
            None => match rivals.nth_back(self.width - 1) {
                Some(oldest) => oldest.since.checked_add(self.patience),
                None => Some(Duration::ZERO),
            },
        }
    }

    /// When the next job may start, unless that depends on a running one.
    pub fn next_start(&self) -> Option<Duration> {
        self.queues.keys().filter_map(|&it| self.start_time(it)).min()
    }

    /// A queue whose job may start now. The parked ones come first, since their jobs are older.
    pub fn due(&self, now: Duration) -> Option<Source> {
        let mut sources = self.queues.keys().rev().copied();
        sources.find(|&it| self.start_time(it).is_some_and(|it| it <= now))
    }

    /// Notes that a thread has taken jobs from a queue.
    pub fn begin(&mut self, source: Source, now: Duration) -> Ticket {
        self.last_ticket += 1;
        let ticket = Ticket(self.last_ticket);
        self.running.push(Running { ticket, waits_for: source, since: now });
        ticket
    }

    pub fn note_wait(&mut self, ticket: Ticket, holdup: Holdup) {
        let running = self.running.iter_mut().filter(|it| it.ticket == ticket);
        running.for_each(|it| it.waits_for = Some(holdup));
    }

    pub fn end(&mut self, ticket: Ticket) {
        self.running.retain(|it| it.ticket != ticket);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_that_wait_hold_back_no_other_and_get_a_bounded_number_of_threads() {
        let (mut backlog, second) = (Backlog::new(2, Duration::from_secs(1)), Duration::from_secs);
        for source in [None, Some(Holdup::Map), Some(Holdup::Node(1))] {
            (0..100).for_each(|job| backlog.push(source, job));
        }
        let mut start_all = |now| {
            let start = || backlog.due(now).inspect(|&it| _ = backlog.begin(it, now));
            Vec::from_iter(std::iter::from_fn(start))
        };
        assert_eq!(start_all(second(0)), [Some(Holdup::Map), Some(Holdup::Node(1)), None, None]);
        assert_eq!(start_all(second(1)), [None, None]);
        assert_eq!(start_all(second(9)), []);
    }
}
