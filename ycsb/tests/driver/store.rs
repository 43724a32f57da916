//! A store in a hash map that remembers all that was asked of it.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, atomic::AtomicBool},
    thread,
};

use clap::Parser;
use ycsb::{
    Arguments, Phase, Plan, Report,
    store::{Call, Cost, Reply, Session, Store},
};

#[derive(Default)]
pub struct State {
    /// Every value that each key has had. A version is a place in this list.
    pub history: HashMap<Vec<u8>, Vec<Vec<u8>>>,
    /// The key of every call, in order.
    pub keys: Vec<Vec<u8>>,
    pub batch_sizes: Vec<usize>,
    pub rejections: u64,
}

/// Sees the number of calls so far, before the next one, and may fail that with a reason.
type Fault = Box<dyn Fn(usize) -> Option<String> + Sync>;

#[derive(Default)]
pub struct TestStore {
    state: Mutex<State>,
    pub fault: Option<Fault>,
    pub interrupted: AtomicBool,
}

impl TestStore {
    /// A store that holds the records of a workload, and has forgotten the calls that loaded them.
    pub fn loaded(arguments: &str) -> Self {
        let store = Self::default();
        assert_eq!(store.drive(Phase::Load, arguments).problem(), None);
        let history = std::mem::take(&mut store.state().history);
        *store.state() = State { history, ..State::default() };
        store
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn drive(&self, phase: Phase, arguments: &str) -> Report {
        let arguments = Arguments::parse_from(["ycsb"].into_iter().chain(arguments.split(' ')));
        ycsb::drive(self, &Plan::new(phase, &arguments).unwrap(), &self.interrupted).unwrap()
    }

    pub fn run(&self, arguments: &str) -> Report {
        self.drive(Phase::Run, arguments)
    }

    fn answer(&self, call: Call) -> Answer {
        let (Call::Get(key) | Call::Put(key, _) | Call::CompareAndSwap(key, ..)) = call;
        let mut state = self.state();
        state.keys.push(key.to_vec());
        if let Some(reason) = self.fault.as_ref().and_then(|fault| fault(state.keys.len() - 1)) {
            return Answer::Failed(reason);
        }
        let current = state.history.get(key).map_or(0, Vec::len);
        match call {
            Call::Get(_) if current == 0 => Answer::Plain(Reply::Missing),
            Call::Get(_) => Answer::Value(state.history[key][current - 1].clone(), current as u64),
            Call::CompareAndSwap(_, version, _) if version != current as u64 => {
                state.rejections += 1;
                Answer::Plain(Reply::Rejected)
            }
            Call::Put(_, value) | Call::CompareAndSwap(_, _, value) => {
                state.history.entry(key.to_vec()).or_default().push(value.to_vec());
                Answer::Plain(Reply::Written)
            }
        }
    }
}

enum Answer {
    Value(Vec<u8>, u64),
    Failed(String),
    Plain(Reply<'static>),
}

struct TestSession<'a> {
    store: &'a TestStore,
    answers: Vec<Answer>,
}

impl Store for TestStore {
    const NAME: &str = "test";

    fn session(&self) -> anyhow::Result<impl Session> {
        Ok(TestSession { store: self, answers: Vec::new() })
    }

    fn transport(&self) -> String {
        "memory".into()
    }

    fn is_private(&self) -> bool {
        false
    }
}

impl Session for TestSession<'_> {
    /// Lets other threads in first, then takes the calls backwards: the worst that a store may do.
    fn execute<'a>(&mut self, calls: impl ExactSizeIterator<Item = Call<'a>> + Clone) {
        self.store.state().batch_sizes.push(calls.len());
        thread::yield_now();
        let calls: Vec<_> = calls.collect();
        self.answers = calls.into_iter().rev().map(|call| self.store.answer(call)).collect();
        self.answers.reverse();
    }

    fn reply(&self, index: usize) -> Reply<'_> {
        match &self.answers[index] {
            Answer::Value(value, version) => Reply::Value(value, *version),
            Answer::Failed(reason) => Reply::Failed(reason),
            Answer::Plain(reply) => *reply,
        }
    }

    fn cost(&self, _index: usize) -> Cost {
        Cost { round_trips: 1, verbs: 2, bytes: 30 }
    }
}
