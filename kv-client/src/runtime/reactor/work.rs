//! Blocking work that waits for a thread: a large value, a batch, or any code of the user's.
//!
//! Work cannot be put off once it has begun. So it is parked beforehand if one of its keys is on a node
//! that lags, and work that only reads has threads that no wait for memory can take.

use std::time::Duration;

use super::{
    backlog::{Backlog, Source, Ticket},
    earliest,
    queue::LONGEST,
};
use crate::protocol::op::Holdup;

/// Work that has run for this long no longer keeps other work from starting. It is more than a node
/// needs to be found lagging.
const PATIENCE: Duration = Duration::from_millis(25);

/// What some work may have to wait for.
#[derive(Debug)]
pub struct Needs {
    /// Whether it may need memory.
    pub writes: bool,
    /// Its keys, as far as they are known and matter.
    pub keys: Vec<Vec<u8>>,
}

#[derive(Clone, Copy)]
enum Class {
    Reading,
    Writing,
    /// With no time left its calls fail at once, but it is the user's code, and may block.
    Late,
}

struct Job {
    run: Box<dyn FnOnce() + Send>,
    keys: Vec<Vec<u8>>,
    due: Duration,
}

/// Work that a thread has taken.
pub struct Work {
    /// None once it has run.
    job: Option<Job>,
    class: Class,
    source: Source,
    ticket: Ticket,
}

impl Work {
    pub fn keys(&self) -> &[Vec<u8>] {
        self.job.as_ref().map_or(&[], |it| &it.keys)
    }

    pub fn holdup(&self) -> Option<Holdup> {
        self.source
    }

    /// Runs it, unless it has a holdup that it has not been parked for.
    pub fn run_unless(mut self, holdup: Option<Holdup>) -> Self {
        if let Some(job) = self.job.take_if(|_| holdup.is_none() || holdup == self.source) {
            (job.run)();
        }
        Self { source: holdup, ..self }
    }
}

pub struct WorkQueues {
    /// By class.
    backlogs: [Backlog<Job>; 3],
    /// No work is late before this.
    pub alarm: Option<Duration>,
}

impl WorkQueues {
    pub fn new(width: usize) -> Self {
        Self { backlogs: [width, width, 1].map(|it| Backlog::new(it, PATIENCE)), alarm: None }
    }

    pub fn add(
        &mut self,
        needs: Needs,
        run: Box<dyn FnOnce() + Send>,
        timeout: Duration,
        now: Duration,
    ) {
        let class = if needs.writes { Class::Writing } else { Class::Reading };
        self.push(class, None, Job { run, keys: needs.keys, due: now + timeout.min(LONGEST) });
    }

    fn push(&mut self, class: Class, source: Source, job: Job) {
        self.alarm = earliest(self.alarm, Some(job.due));
        self.backlogs[class as usize].push(source, job);
    }

    pub fn running(&self) -> usize {
        self.backlogs.iter().map(Backlog::running).sum()
    }

    pub fn next_start(&self) -> Option<Duration> {
        self.backlogs.iter().filter_map(Backlog::next_start).min()
    }

    pub fn take(&mut self, now: Duration) -> Option<Work> {
        [Class::Late, Class::Reading, Class::Writing].into_iter().find_map(|class| {
            let backlog = &mut self.backlogs[class as usize];
            let source = backlog.due(now)?;
            Some(Work {
                job: backlog.pop(source),
                class,
                source,
                ticket: backlog.begin(source, now),
            })
        })
    }

    /// Parks it again if it has not run.
    pub fn end(&mut self, Work { job, class, source, ticket }: Work) {
        self.backlogs[class as usize].end(ticket);
        job.into_iter().for_each(|job| self.push(class, source, job));
    }

    /// Has the work whose time is up begun at once, whatever it waits behind.
    pub fn hasten_late(&mut self, now: Duration) {
        let [waiting @ .., late] = &mut self.backlogs;
        for (_, job) in waiting.iter_mut().flat_map(|it| it.extract(|it| it.due <= now)) {
            late.push(None, Job { keys: Vec::new(), ..job });
        }
        self.alarm = waiting.iter().flat_map(Backlog::iter).map(|it| it.due).min();
    }
}
