//! The calls that wait to share a window, and their deadlines. Like the backlog, it reads no clock.

use std::{collections::BTreeMap, time::Duration};

use fabric::hooks::{Mistake, planted, reached};

use super::backlog::{Backlog, Source, Ticket};
use crate::{
    protocol::{
        engine::WINDOW,
        op::{Holdup, Outcome},
    },
    runtime::backoff::{Contention, Loss},
    types::OwnedCall,
};

/// A longer deadline counts as this one, which any clock can hold.
pub const LONGEST: Duration = Duration::from_secs(1 << 30);
/// A call on a lane is given this part of its time again, so that calls whose deadlines are near
/// can share a window.
const GRACE: u32 = 16;

/// Whoever waits for a call.
#[derive(Debug)]
pub struct Waiter<A> {
    /// Where the answer goes.
    pub answer: A,
    /// The whole time that the call was given.
    pub timeout: Duration,
    due: Duration,
}

/// Calls that a thread is to carry out together.
#[derive(Debug)]
pub struct Window {
    /// At most [`WINDOW`].
    pub calls: Vec<OwnedCall>,
    /// The time that it has.
    pub timeout: Duration,
    /// What its calls were put off by, if they were.
    pub holdup: Option<Holdup>,
    ticket: Ticket,
    began: Duration,
}

struct Running<A> {
    /// None once the call has been answered or put off.
    waiter: Option<Waiter<A>>,
    /// When it is told that it is late. None for a write: if it were told, its caller could read the key
    /// and write again before the window had even posted the first write.
    limit: Option<Duration>,
}

/// Calls that have no answer yet. `A` is where an answer goes.
pub struct Queue<A> {
    backlog: Backlog<(OwnedCall, Waiter<A>)>,
    running: BTreeMap<Ticket, Vec<Running<A>>>,
    pub(crate) contention: Contention,
    /// No call is late before this.
    pub alarm: Option<Duration>,
}

impl<A> Queue<A> {
    /// One that has up to `width` windows under way, apart from those that wait.
    pub fn new(width: usize) -> Self {
        let (running, contention) = Default::default();
        Self { backlog: Backlog::new(width, Duration::MAX), running, contention, alarm: None }
    }

    /// Adds a call, to the queue of a holdup if it is known to have one.
    pub fn add(
        &mut self,
        source: Source,
        call: OwnedCall,
        answer: A,
        timeout: Duration,
        now: Duration,
    ) {
        let due = now + timeout.min(LONGEST);
        self.park(source, call, Waiter { answer, timeout, due });
    }

    fn park(&mut self, source: Source, call: OwnedCall, waiter: Waiter<A>) {
        self.alarm = Some(self.alarm.map_or(waiter.due, |it| it.min(waiter.due)));
        self.backlog.push(source, (call, waiter));
    }

    /// Whether it has no call at all.
    pub fn is_idle(&self) -> bool {
        self.backlog.is_idle()
    }

    /// How many windows are under way.
    pub fn windows(&self) -> usize {
        self.running.len()
    }

    /// When the next window may start, unless that depends on a running one.
    pub fn next_start(&self) -> Option<Duration> {
        self.backlog.next_start()
    }

    /// The first caller of each queue, and when its window may start.
    pub(crate) fn heads(&self) -> impl Iterator<Item = (Source, &A, Option<Duration>)> {
        self.backlog
            .heads()
            .map(|(source, it)| (source, &it.1.answer, self.backlog.start_time(source)))
    }

    /// The next window that may start. It leaves out the calls that nobody waits for any more.
    pub fn take_window(
        &mut self,
        now: Duration,
        is_dropped: impl Fn(&A) -> bool,
    ) -> Option<Window> {
        loop {
            if let Some(window) = self.take_from(self.backlog.due(now)?, now, &is_dropped) {
                return Some(window);
            }
        }
    }

    /// No window outlasts the deadline of one of its writes, since only the window can answer a write.
    pub(crate) fn take_from(
        &mut self,
        source: Source,
        now: Duration,
        is_dropped: impl Fn(&A) -> bool,
    ) -> Option<Window> {
        let (mut calls, mut running) = (Vec::new(), Vec::new());
        let (mut latest, mut limit, mut left_out) = (None, None::<Duration>, Vec::new());
        while calls.len() < WINDOW
            && left_out.len() < WINDOW
            && let Some((call, waiter)) = self.backlog.pop(source)
        {
            if is_dropped(&waiter.answer) {
                continue;
            }
            let (writes, last) =
                (call.call().kind.changes_key(), waiter.due + waiter.timeout.min(LONGEST) / GRACE);
            let (end, bound) = (
                latest.max(Some(waiter.due)),
                limit.into_iter().chain(writes.then_some(last)).min(),
            );
            if bound.is_some() && end > bound {
                left_out.push((call, waiter));
                continue;
            }
            (latest, limit) = (end, bound);
            let limit = match writes {
                true => planted(Mistake::GiveUpSharedWrite).then_some(waiter.due),
                false => Some(last),
            };
            running.push(Running { waiter: Some(waiter), limit });
            calls.push(call);
        }
        left_out.into_iter().rev().for_each(|it| self.backlog.push_front(source, it));
        let (timeout, ticket) = (latest?.saturating_sub(now), self.backlog.begin(source, now));
        self.running.insert(ticket, running);
        Some(Window { calls, timeout, holdup: source, ticket, began: now })
    }

    /// Takes what a window's calls have come to so far, as it begins to wait for the rest. Returns the
    /// callers that are now to be answered, each with its place in the window.
    pub fn note_wait<'a>(
        &mut self,
        window: &Window,
        outcomes: impl Iterator<Item = &'a Outcome>,
        holdup: Holdup,
    ) -> Vec<(usize, A)> {
        self.backlog.note_wait(window.ticket, holdup);
        let mut running = self.running.remove(&window.ticket).unwrap_or_default();
        let answered = self.sort_out(window, &mut running, outcomes);
        if !answered.is_empty() {
            reached("a call was answered while its window waited");
        }
        self.running.insert(window.ticket, running);
        answered
    }

    /// Likewise, at the end of a window. Those of its calls that are still pending have failed.
    pub fn end_window<'a>(
        &mut self,
        window: &Window,
        outcomes: impl Iterator<Item = &'a Outcome> + Clone,
        now: Duration,
    ) -> Vec<(usize, A)> {
        self.backlog.end(window.ticket);
        let mut running = self.running.remove(&window.ticket).unwrap_or_default();
        let contended = running.iter().zip(outcomes.clone());
        let contended = contended.filter(|it| *it.1 == Outcome::PutOff(Holdup::Contention));
        let (due, is_retry) = (
            contended.filter_map(|it| Some(it.0.waiter.as_ref()?.due)).min(),
            window.holdup == Some(Holdup::Contention),
        );
        match due {
            // Windows that are tried for the first time must not keep postponing the parked calls.
            Some(due) if is_retry || self.heads().all(|it| it.0 != Some(Holdup::Contention)) => {
                let (took, left) = (now - window.began, due.saturating_sub(now));
                self.back_off(Loss { was_retry: is_retry, took, left }, now)
            }
            Some(due) => _ = self.cap_pause(due.saturating_sub(now), now),
            None if is_retry => self.contention.relax(),
            None => {}
        }
        let mut answered = self.sort_out(window, &mut running, outcomes);
        answered.extend((0..).zip(running).filter_map(|(at, it)| Some((at, it.waiter?.answer))));
        answered
    }

    /// Delays the calls that contention has put off.
    pub(crate) fn back_off(&mut self, loss: Loss, now: Duration) {
        self.backlog.pause(Holdup::Contention, now, self.contention.pause(loss, now));
    }

    /// Ends that delay in time for a call that has so long left. Says whether it was longer.
    pub(crate) fn cap_pause(&mut self, left: Duration, now: Duration) -> bool {
        self.backlog.cap_pause(Holdup::Contention, now + left.min(LONGEST) / 3)
    }

    /// Parks the calls that are put off, and returns the callers of those that have ended.
    fn sort_out<'a>(
        &mut self,
        window: &Window,
        running: &mut [Running<A>],
        outcomes: impl Iterator<Item = &'a Outcome>,
    ) -> Vec<(usize, A)> {
        let mut answered = Vec::new();
        for (at, (it, outcome)) in running.iter_mut().zip(outcomes).enumerate() {
            match (it.waiter.take_if(|_| !outcome.is_pending()), outcome.holdup()) {
                (Some(waiter), None) => answered.push((at, waiter.answer)),
                // The calls of different callers have no order.
                (Some(waiter), Some(Holdup::Order)) => {
                    self.park(None, window.calls[at].clone(), waiter)
                }
                (Some(waiter), holdup) => self.park(holdup, window.calls[at].clone(), waiter),
                (None, _) => {}
            }
        }
        answered
    }

    /// Takes out the callers that pass a test, unless a window has their calls.
    pub(crate) fn withdraw(
        &mut self,
        test: impl Fn(&Waiter<A>) -> bool,
    ) -> Vec<(Source, Waiter<A>)> {
        Vec::from_iter(self.backlog.extract(|it| test(&it.1)).into_iter().map(|it| (it.0, it.1.1)))
    }

    /// Takes out all whose time is up and who have changed nothing, each with any holdup that it has.
    pub fn take_late(&mut self, now: Duration) -> Vec<(Source, Waiter<A>)> {
        let mut late = self.withdraw(|it| it.due <= now);
        let running = self.running.values_mut().flatten();
        let running = running.filter(|it| it.limit.is_some_and(|it| it <= now));
        late.extend(running.filter_map(|it| Some((None, it.waiter.take()?))));
        let running = self.running.values().flatten().filter(|it| it.waiter.is_some());
        let waiting = self.backlog.iter().map(|it| it.1.due);
        self.alarm = running.filter_map(|it| it.limit).chain(waiting).min();
        late
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Call;

    #[test]
    fn a_hasty_write_shares_no_window_with_a_patient_call() {
        let (mut queue, now) = (Queue::new(2), Duration::ZERO);
        let (put, get) = (Call::put(b"key", b""), Call::get(b"key"));
        for (call, seconds) in [(put, 1), (get, 9), (get, 1), (put, 9), (put, 1)] {
            queue.add(None, OwnedCall::new(&call), (), Duration::from_secs(seconds), now);
        }
        let windows = [(); 2].map(|()| {
            let window = queue.take_window(now, |()| false).unwrap();
            (window.calls.len(), window.timeout.as_secs())
        });
        assert_eq!(windows, [(3, 1), (2, 9)]);
    }

    #[test]
    fn a_hasty_call_does_not_sit_out_a_patient_ones_pause() {
        let (mut queue, ms) = (Queue::new(1), Duration::from_millis);
        let lose = |queue: &mut Queue<()>, timeout, began, ended| {
            queue.add(None, OwnedCall::new(&Call::put(b"key", b"")), (), ms(timeout), ms(began));
            let window = queue.take_window(ms(began), |()| false).unwrap();
            queue.end_window(&window, [Outcome::PutOff(Holdup::Contention)].iter(), ms(ended));
        };
        lose(&mut queue, 9000, 0, 100);
        assert!(queue.next_start() >= Some(ms(300)));
        lose(&mut queue, 31, 100, 101);
        assert_eq!(queue.next_start(), Some(ms(111)));
    }

    #[test]
    fn a_read_that_was_behind_a_starved_write_does_not_wait_with_it() {
        let (mut queue, now) = (Queue::new(1), Duration::ZERO);
        for call in [Call::put(b"key", b""), Call::get(b"key")] {
            queue.add(None, OwnedCall::new(&call), (), Duration::from_secs(1), now);
        }
        let window = queue.take_window(now, |()| false).unwrap();
        let outcomes = [Holdup::Memory(0), Holdup::Order].map(Outcome::PutOff);
        queue.end_window(&window, outcomes.iter(), now);
        let windows = [(); 2].map(|()| queue.take_window(now, |()| false).unwrap().holdup);
        assert_eq!(windows, [Some(Holdup::Memory(0)), None]);
    }
}
