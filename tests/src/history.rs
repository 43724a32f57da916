//! Calls as a process logs them, in a form that outlives it, and the judge of such logs.
//!
//! Every value that is written carries a number of its own, so a number stands for one write and
//! for its version. Times are from the monotonic clock, which all processes of a host share.

mod gateway;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use kv_client::{Call, Client, Error, Replies, Reply, Version};
use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::{data, harness::PATIENCE};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Request {
    Get,
    Put(u64),
    PutIfAbsent(u64),
    Swap { old: u64, version: Version, new: u64 },
    Delete,
    DeleteVersion { old: u64, version: Version },
    Increment,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Response {
    /// What a get or an increment returned.
    Number(Option<u64>),
    /// Whether a write changed the key.
    Changed(bool),
    NotApplied,
    Unknown,
}

#[derive(Serialize, Deserialize)]
enum Event {
    Called(i64, Vec<(u64, Request)>),
    Returned(i64, Vec<Response>),
}

fn now() -> i64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// A number as decimal text, then up to 1 KB that follow from it.
fn encode(number: u64) -> Vec<u8> {
    let filler = data::value(number, 0, fastrand::Rng::with_seed(number).usize(..1000));
    [format!("{number} ").into_bytes(), filler].concat()
}

/// The number in a value from [`encode`], or in a counter.
fn decode(value: &[u8]) -> Result<u64> {
    let digits = value.split(|&byte| byte == b' ').next().unwrap_or_default();
    let number = str::from_utf8(digits)?.parse()?;
    ensure!(digits == value || encode(number) == value, "nobody wrote this value");
    Ok(number)
}

/// The key, number and version of a value that was read.
pub type Seen = (u64, u64, Version);

/// Makes calls, and writes each to a file before it begins and after it ends.
pub struct Recorder {
    file: File,
    replies: Replies,
}

impl Recorder {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self { file: File::create_new(path)?, replies: Replies::default() })
    }

    fn log(&mut self, event: &Event) -> Result<()> {
        Ok(self.file.write_all(&postcard::to_stdvec(event)?)?)
    }

    /// Makes one batch of calls. Returns each value that it read.
    pub fn call(&mut self, client: &Client, requests: &[(u64, Request)]) -> Result<Vec<Seen>> {
        let bytes = |&(key, request): &(u64, Request)| match request {
            Request::Put(new) | Request::PutIfAbsent(new) | Request::Swap { new, .. } => {
                (data::key(key).into_bytes(), encode(new))
            }
            _ => (data::key(key).into_bytes(), Vec::new()),
        };
        let bytes: Vec<_> = requests.iter().map(bytes).collect();
        let calls =
            requests.iter().zip(&bytes).map(|((_, request), (key, value))| match *request {
                Request::Get => Call::get(key),
                Request::Put(_) => Call::put(key, value),
                Request::PutIfAbsent(_) => Call::put_if_absent(key, value),
                Request::Swap { version, .. } => Call::compare_and_swap(key, version, value),
                Request::Delete => Call::delete(key),
                Request::DeleteVersion { version, .. } => Call::delete_version(key, version),
                Request::Increment => Call::increment(key, 1),
            });
        let calls: Vec<_> = calls.collect();

        self.log(&Event::Called(now(), requests.to_vec()))?;
        client.batch(&calls, &mut self.replies);
        let returned = now();

        let (mut responses, mut read) = (Vec::new(), Vec::new());
        for (&(key, request), reply) in requests.iter().zip(self.replies.iter()) {
            responses.push(match (reply, request) {
                (Ok(Reply::Value { value, version }), _) => {
                    let number = decode(value).with_context(|| data::key(key))?;
                    read.push((key, number, version));
                    Response::Number(Some(number))
                }
                (Ok(Reply::Missing), Request::Get) => Response::Number(None),
                (Ok(Reply::Counted { value, .. }), _) => Response::Number(Some(value as u64)),
                (Ok(Reply::Written(_) | Reply::Deleted), _) => Response::Changed(true),
                (Ok(Reply::Missing | Reply::Rejected { .. }), _) => Response::Changed(false),
                (Err(Error::MaybeApplied(_)), _) => Response::Unknown,
                (Err(Error::NotApplied(_)), _) => Response::NotApplied,
                (other, _) => bail!("{request:?} on {} came to {other:?}", data::key(key)),
            });
        }
        self.log(&Event::Returned(returned, responses))?;
        Ok(read)
    }
}

/// One key, as a sequential store would have it.
#[derive(Clone, Debug)]
struct Register;

impl Model for Register {
    type State = Option<u64>;
    type Op = (Request, Response);
    type Metadata = ();

    fn init() -> Self::State {
        None
    }

    fn step(&state: &Self::State, &(request, response): &Self::Op) -> (bool, Self::State) {
        let write = |holds, new| (Response::Changed(holds), if holds { new } else { state });
        let (expected, next) = match request {
            Request::Get => (Response::Number(state), state),
            Request::Put(new) => write(true, Some(new)),
            Request::PutIfAbsent(new) => write(state.is_none(), Some(new)),
            Request::Swap { old, new, .. } => write(state == Some(old), Some(new)),
            Request::Delete => write(state.is_some(), None),
            Request::DeleteVersion { old, .. } => write(state == Some(old), None),
            Request::Increment => {
                let sum = Some(state.unwrap_or(0) + 1);
                (Response::Number(sum), sum)
            }
        };
        (response == expected || response == Response::Unknown, next)
    }
}

/// The calls of some processes, by key.
#[derive(Default)]
pub struct History {
    keys: BTreeMap<u64, Vec<Operation<Register>>>,
    pub calls: u64,
    /// Writes that were cut short, and may take effect at any later time or never.
    pub in_doubt: u64,
    /// Calls that failed, and changed nothing.
    pub not_applied: u64,
    /// The longest that any process went from one answered call to the next.
    pub longest_gap: Duration,
}

impl History {
    /// Adds a log. A kill can cut its last event short, which then says nothing.
    pub fn read(&mut self, path: &Path) -> Result<()> {
        let bytes = fs::read(path)?;
        let (mut rest, mut open, mut answered) = (&bytes[..], (0, Vec::new()), None);
        loop {
            let event;
            (event, rest) = match postcard::take_from_bytes(rest) {
                Err(postcard::Error::DeserializeUnexpectedEnd) => break,
                taken => taken?,
            };
            match event {
                Event::Called(time, requests) => open = (time, requests),
                Event::Returned(time, responses) => {
                    let since = *answered.get_or_insert(open.0);
                    self.longest_gap =
                        self.longest_gap.max(Duration::from_nanos((time - since) as u64));
                    if !responses
                        .iter()
                        .any(|it| matches!(it, Response::NotApplied | Response::Unknown))
                    {
                        answered = Some(time);
                    }
                    for ((key, request), response) in open.1.drain(..).zip(responses) {
                        self.add(key, request, response, open.0, time);
                    }
                }
            }
        }
        for (key, request) in open.1 {
            self.add(key, request, Response::Unknown, open.0, i64::MAX);
        }
        Ok(())
    }

    fn add(&mut self, key: u64, request: Request, response: Response, called: i64, ended: i64) {
        self.not_applied += u64::from(matches!(response, Response::NotApplied));
        let return_time = match (request, response) {
            (_, Response::NotApplied) | (Request::Get, Response::Unknown) => return,
            (_, Response::Unknown) => i64::MAX,
            _ => ended,
        };
        self.calls += 1;
        self.in_doubt += u64::from(return_time == i64::MAX);
        let op = (request, response);
        let call =
            Operation { client_id: None, call_time: called, return_time, op, metadata: None };
        self.keys.entry(key).or_default().push(call);
    }

    /// Fails unless every key's calls are known to be linearizable.
    pub fn judge(&self) -> Result<()> {
        for (&key, calls) in &self.keys {
            let verdict = check_operations_timeout(calls, PATIENCE);
            let (key, count) = (data::key(key), calls.len());
            ensure!(verdict == CheckResult::Ok, "the {count} calls on {key} are {verdict:?}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{Request::*, Response::*, *};

    fn is_linearizable(calls: &[(Request, Response)]) -> bool {
        let mut history = History::default();
        for (time, &(request, response)) in (0..).step_by(2).zip(calls) {
            history.add(0, request, response, time, time + 1);
        }
        history.judge().is_ok()
    }

    #[test]
    fn a_write_in_doubt_may_land_late_or_never_but_not_twice() {
        let (first, doubtful) = ((Put(1), Changed(true)), (Put(2), Unknown));
        let reads = |number| (Get, Number(Some(number)));
        assert!(is_linearizable(&[first, doubtful, reads(1)]));
        assert!(is_linearizable(&[first, doubtful, reads(1), reads(2)]));
        assert!(!is_linearizable(&[doubtful, reads(2), first, reads(2)]));
    }

    #[test]
    fn a_lost_write_and_a_refused_one_that_shows_are_caught() {
        assert!(!is_linearizable(&[(Put(1), Changed(true)), (Get, Number(None))]));
        assert!(!is_linearizable(&[(Put(1), NotApplied), (Get, Number(Some(1)))]));
        assert!(!is_linearizable(&[(Increment, Number(Some(1))); 2]));
    }
}
