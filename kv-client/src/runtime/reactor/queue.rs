//! The async calls that have no answer yet, and their deadlines.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use futures_channel::oneshot::Sender;

use crate::{
    Error,
    protocol::{engine::WINDOW, op::Outcome},
    types::OwnedCall,
};

/// A longer deadline counts as this one, which any clock can hold.
const LONGEST: Duration = Duration::from_secs(1 << 30);
/// A call on a lane is given this part of its time again, so that calls whose deadlines are near
/// can share a window.
const GRACE: u32 = 16;

/// A call's outcome, and the value that it read.
pub type Answer = Result<(Outcome, Vec<u8>), Error>;
pub type Work = Box<dyn FnOnce() + Send>;

pub struct Waiter {
    pub answer: Sender<Answer>,
    pub timeout: Duration,
    /// When the timer answers it. None for a write that a lane has: if the timer answered, the caller
    /// could read the key and write again before the window had even posted the first write.
    due: Option<Instant>,
}

impl Waiter {
    fn is_late(&self, now: Instant) -> bool {
        self.due.is_some_and(|due| due <= now)
    }
}

#[derive(Default)]
pub struct Queue {
    requests: VecDeque<(OwnedCall, Waiter)>,
    work: VecDeque<(Work, Instant)>,
    /// For each thread, those who wait for its window.
    running: Vec<Vec<Option<Waiter>>>,
    /// Nothing is due before this.
    pub alarm: Option<Instant>,
}

impl Queue {
    pub fn add_request(&mut self, call: OwnedCall, timeout: Duration, answer: Sender<Answer>) {
        let due = Some(self.set_alarm(timeout));
        self.requests.push_back((call, Waiter { answer, timeout, due }));
    }

    pub fn add_work(&mut self, work: Work, timeout: Duration) {
        let due = self.set_alarm(timeout);
        self.work.push_back((work, due));
    }

    fn set_alarm(&mut self, timeout: Duration) -> Instant {
        let due = Instant::now() + timeout.min(LONGEST);
        self.alarm = Some(self.alarm.map_or(due, |it| it.min(due)));
        due
    }

    /// How many threads would have something to do.
    pub fn demand(&self) -> usize {
        self.work.len() + self.requests.len().div_ceil(WINDOW)
    }

    pub fn take_work(&mut self) -> Option<Work> {
        self.work.pop_front().map(|it| it.0)
    }

    /// Gives a thread the next window of calls, if any wait. Returns the longest time that one has.
    ///
    /// No window outlasts the deadline of one of its writes, since only the window can answer a write.
    pub fn take_window(&mut self, thread: usize, calls: &mut Vec<OwnedCall>) -> Option<Duration> {
        self.running.resize_with(self.running.len().max(thread + 1), Vec::new);
        let (mut latest, mut limit, mut left_out) = (None, None::<Instant>, Vec::new());
        while calls.len() < WINDOW
            && left_out.len() < WINDOW
            && let Some((call, mut waiter)) = self.requests.pop_front()
        {
            let Some(due) = waiter.due.filter(|_| !waiter.answer.is_canceled()) else { continue };
            let (writes, last) =
                (call.call().kind.changes_key(), due + waiter.timeout.min(LONGEST) / GRACE);
            let (end, bound) =
                (latest.max(Some(due)), limit.into_iter().chain(writes.then_some(last)).min());
            if bound.is_some() && end > bound {
                left_out.push((call, waiter));
                continue;
            }
            (latest, limit, waiter.due) = (end, bound, (!writes).then_some(last));
            self.running[thread].push(Some(waiter));
            calls.push(call);
        }
        left_out.into_iter().rev().for_each(|it| self.requests.push_front(it));
        latest.map(|it| it.saturating_duration_since(Instant::now()))
    }

    /// Swaps an empty list for that of a thread's window. Those that were late are missing from it.
    pub fn end_window(&mut self, thread: usize, waiters: &mut Vec<Option<Waiter>>) {
        std::mem::swap(&mut self.running[thread], waiters);
    }

    /// Takes out all whose time is up, and sets the alarm for the rest.
    pub fn take_late(&mut self, now: Instant) -> (Vec<Waiter>, Vec<Work>) {
        let running = self.running.iter_mut().flatten();
        let mut waiters: Vec<_> =
            running.filter_map(|it| it.take_if(|it| it.is_late(now))).collect();
        waiters.extend(extract(&mut self.requests, |it| it.1.is_late(now)).map(|it| it.1));
        let work = extract(&mut self.work, |it| it.1 <= now).map(|it| it.0).collect();
        let rest =
            self.running.iter().flatten().flatten().chain(self.requests.iter().map(|it| &it.1));
        self.alarm = rest.filter_map(|it| it.due).chain(self.work.iter().map(|it| it.1)).min();
        (waiters, work)
    }
}

fn extract<T>(queue: &mut VecDeque<T>, test: impl Fn(&T) -> bool) -> impl Iterator<Item = T> {
    let mut all = Vec::from(std::mem::take(queue));
    let taken: Vec<_> = all.extract_if(.., |it| test(it)).collect();
    *queue = all.into();
    taken.into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Call;

    #[test]
    fn a_hasty_write_shares_no_window_with_a_patient_call() {
        let (mut queue, mut receivers) = (Queue::default(), Vec::new());
        let (put, get) = (Call::put(b"key", b""), Call::get(b"key"));
        for (call, hours) in [(put, 1), (get, 9), (get, 1), (put, 9), (put, 1)] {
            let (answer, receiver) = futures_channel::oneshot::channel();
            queue.add_request(OwnedCall::new(&call), Duration::from_secs(hours * 3600), answer);
            receivers.push(receiver);
        }
        let windows = [0, 1].map(|thread| {
            let mut calls = Vec::new();
            let time = queue.take_window(thread, &mut calls).unwrap();
            (calls.len(), time.as_secs().div_ceil(3600))
        });
        assert_eq!(windows, [(3, 1), (2, 9)]);
    }
}
