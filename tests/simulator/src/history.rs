//! Every call of a run and what it came to, by key.

use std::{
    collections::BTreeMap,
    fmt::{self, Write},
    hash::{Hash, Hasher},
    rc::Rc,
};

use fastrand::Rng;
use kv_client::{
    Error, Version,
    simulation::{CallResult, Outcome},
};
use porcupine_rs::{CheckResult, Operation};

use crate::{
    audit::DAMAGED_KEY,
    executor::{MICROSECOND, NEVER, Process, Time},
    model::{self, Bytes, Event, Register, Request, Response, Timed, Turn, Writes, operation},
    plan::{Odds, Plan},
};

/// The search is exponential in the calls that overlap on one key, so the workload keeps to these.
const MOST_IN_FLIGHT: usize = 8;
const MOST_UNANSWERED: usize = 6;
/// Where keys vanish, each unanswered write may count twice. This bounds them with those in flight.
const MOST_OPEN: usize = 12;

#[derive(Clone, Debug)]
pub struct Key {
    pub number: usize,
    pub name: Rc<[u8]>,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "key {}", self.number)
    }
}

/// Who makes a batch.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub process: Process,
    /// The number of its lane, among those of all clients.
    pub lane: usize,
}

/// A write that may have been applied. Its own process's next answer on the key settles it.
struct Doubt {
    process: Process,
    since: i64,
    write: Writes,
}

struct KeyHistory {
    key: Key,
    operations: Vec<Operation<Register>>,
    in_flight: usize,
    unanswered: usize,
    doubts: Vec<Doubt>,
    /// The last two that calls have returned.
    versions: [Version; 2],
}

#[derive(Default)]
pub struct History {
    keys: Vec<KeyHistory>,
    /// Orders the starts and ends of batches.
    clock: i64,
    pub calls: u32,
    keys_vanish: bool,
    is_cluster: bool,
    /// For each version that a call stored, its key.
    stored: BTreeMap<u64, usize>,
}

impl History {
    pub fn new(Plan { load, shape, cluster, .. }: &Plan, rng: &mut Rng) -> Self {
        let keys_vanish = shape.evicts || load.expiring != Odds::default();
        let mut this = Self { keys_vanish, is_cluster: cluster.is_some(), ..Self::default() };
        (0..load.keys).for_each(|_| _ = this.add_key(rng.usize(1..=load.longest_key)));
        this
    }

    /// A new key of `bytes`, or of as many as its number has digits.
    pub fn add_key(&mut self, bytes: usize) -> Key {
        let number = self.keys.len();
        let key = Key { number, name: format!("{number:-<bytes$}").as_bytes().into() };
        self.keys.push(KeyHistory {
            key: key.clone(),
            operations: Vec::new(),
            in_flight: 0,
            unanswered: 0,
            doubts: Vec::new(),
            versions: Default::default(),
        });
        key
    }

    pub fn key(&self, number: usize) -> Key {
        self.keys[number].key.clone()
    }

    pub fn recent_versions(&self, key: &Key) -> [Version; 2] {
        self.keys[key.number].versions
    }

    /// Whether the key's history stays easy to judge with this many more calls in flight.
    pub fn has_room(&self, key: &Key, calls: usize, writes: bool) -> bool {
        let it = &self.keys[key.number];
        let open = it.unanswered + (it.in_flight + calls) * (1 + usize::from(self.keys_vanish));
        it.in_flight + calls <= MOST_IN_FLIGHT
            && (!writes || it.unanswered < MOST_UNANSWERED && open <= MOST_OPEN)
    }

    /// Notes the start of a batch or a scan, and returns its time.
    pub fn begin(&mut self, calls: &[(Key, Request)]) -> i64 {
        calls.iter().for_each(|(key, _)| self.keys[key.number].in_flight += 1);
        self.calls += calls.len().max(1) as u32;
        self.tick()
    }

    pub fn end(
        &mut self,
        Caller { process, lane }: Caller,
        began: i64,
        span: (Time, Time),
        calls: &[(Key, Request)],
        results: &[CallResult],
        values: &[u8],
    ) -> Result<(), String> {
        let ended = self.tick();
        for ((key, request), CallResult { outcome, .. }) in calls.iter().zip(results) {
            let (it, request) = (&mut self.keys[key.number], request.clone());
            it.in_flight -= 1;
            let response = match *outcome {
                Outcome::Value(ref range, version, _) => {
                    Response::Value(Bytes(values[range.clone()].into()), version)
                }
                Outcome::Present(version) => Response::Present(version),
                Outcome::Described(it) => {
                    Response::Described(it.value_len(), it.ttl().is_some(), it.version())
                }
                Outcome::Filled(..) => unreachable!("no call has buffers"),
                Outcome::Missing => Response::Missing,
                Outcome::Written(version) => Response::Written(version),
                Outcome::Deleted => Response::Deleted,
                Outcome::Rejected(current) => Response::Rejected(current),
                Outcome::Counted(sum, version) => Response::Counted(sum, version),
                Outcome::Failed(Error::NotANumber) => Response::NotANumber,
                Outcome::Failed(Error::Overflow) => Response::Overflow,
                Outcome::Failed(Error::MaybeApplied(_)) if request.writes() => {
                    let write = 1 << it.doubts.len();
                    it.doubts.push(Doubt { process, since: ended, write });
                    it.unanswered += 1;
                    let span = (span.0, NEVER / 2);
                    if self.keys_vanish && request.builds_on_absence() {
                        it.unanswered += 1;
                        it.operations.push(operation(
                            began,
                            i64::MAX,
                            span,
                            Event::UnansweredOnAbsence(request.clone(), write),
                        ));
                    }
                    it.operations.push(operation(
                        began,
                        i64::MAX,
                        span,
                        Event::Unanswered(request, write),
                    ));
                    continue;
                }
                Outcome::Failed(Error::NotApplied(_) | Error::Unavailable(_))
                    if self.is_cluster =>
                {
                    continue;
                }
                Outcome::Pending
                | Outcome::PutOff(_)
                | Outcome::Failed(Error::Full | Error::MaybeApplied(_)) => {
                    continue;
                }
                Outcome::Failed(ref error) => return Err(format!("{request:?} on {key}: {error}")),
            };
            if let Some(version) = response.stored()
                && self.stored.insert(version.into(), key.number).is_some()
            {
                return Err(format!("two writes got the version {version}"));
            }
            if let Some(version) = response.stored().or(response.seen()) {
                it.versions = [version, it.versions[usize::from(it.versions[0] == version)]];
            }
            let mut turn = Turn { lane: lane as u8, number: 0, is_last: true };
            let mut same_batch =
                it.operations.iter_mut().rev().take_while(|it| it.call_time == began);
            if let Some(earlier) = same_batch.find_map(|it| match &mut it.op.event {
                Event::Answered { turn, .. } => Some(turn),
                _ => None,
            }) {
                (earlier.is_last, turn.number) = (false, earlier.number + 1);
            }
            let own = it.doubts.iter().filter(|it| it.process == process && it.since < began);
            let settles = own.map(|it| it.write).sum();
            let event = Event::Answered { request, response, turn, settles, saw_orphan: false };
            it.operations.push(operation(began, ended, span, event));
        }
        Ok(())
    }

    /// Notes the keys that a whole scan gave.
    pub fn scanned(
        &mut self,
        began: i64,
        span: (Time, Time),
        prefix: &[u8],
        mut found: Vec<Vec<u8>>,
    ) -> Result<(), String> {
        let ended = self.tick();
        for it in self.keys.iter_mut().filter(|it| it.key.name.starts_with(prefix)) {
            let place = found.iter().position(|name| **name == *it.key.name);
            let came = place.map(|place| found.swap_remove(place)).is_some();
            // A cluster's scan may leave out a key that is gone from one replica, and outlives that.
            let may_return =
                self.is_cluster && (self.keys_vanish || it.unanswered + it.in_flight > 0);
            if came || !may_return {
                it.operations.push(operation(began, ended, span, Event::Scanned { came }));
            }
        }
        match found.iter().find(|name| *name != DAMAGED_KEY) {
            Some(name) => Err(format!("a scan gave \"{}\" once too often", name.escape_ascii())),
            None => Ok(()),
        }
    }

    /// Judges every key, and adds all that happened to a digest. No client's clock was more than
    /// `lag` behind the node's.
    pub fn judge(
        &mut self,
        lag: Time,
        first_eviction: Time,
        digest: &mut impl Hasher,
    ) -> Result<(), String> {
        let mut orphans = BTreeMap::new();
        for KeyHistory { key, operations, .. } in &mut self.keys {
            for Operation { call_time, op, .. } in operations.iter_mut() {
                let Timed { event, from, to, follows_eviction } = op;
                (*from, *follows_eviction) =
                    (from.saturating_sub(lag + 2 * MICROSECOND), *to >= first_eviction);
                let Event::Answered { request, response, saw_orphan, .. } = event else { continue };
                (*call_time, &*response).hash(digest);
                let seen = response.seen().map(u64::from);
                let Some(version) = seen.filter(|it| !self.stored.contains_key(it)) else {
                    continue;
                };
                *saw_orphan = true;
                let (owner, value) = orphans.entry(version).or_insert((key.number, None));
                let is_other = matches!(request, Request::Get)
                    && matches!(response, Response::Value(it, _)
                    if *value.get_or_insert_with(|| it.clone()) != *it);
                if *owner != key.number || is_other {
                    return Err(format!("two writes got the version {version}"));
                }
            }
            let mut report = match model::judge(operations) {
                CheckResult::Ok => continue,
                CheckResult::Illegal => format!("the history of {key} is not linearizable:"),
                CheckResult::Unknown => format!("the history of {key} is too hard to judge:"),
            };
            for Operation { call_time, return_time, op, .. } in operations {
                _ = write!(report, "\n  {call_time}..{return_time} {op:?}");
            }
            return Err(report);
        }
        Ok(())
    }

    fn tick(&mut self) -> i64 {
        self.clock += 1;
        self.clock
    }
}
