//! The stand-in's record of what was asked of a card.

use std::collections::{BTreeMap, BTreeSet};

/// One call: `open`, `register`, `deregister`, `make`, `partition`, `connect`, `destroy`,
/// `refuse-make` or `refuse-destroy`. Its fields are `NAME=VALUE`.
#[derive(Clone, Debug)]
pub struct Entry(String);

impl Entry {
    /// Which call it is.
    pub fn call(&self) -> &str {
        self.0.split(' ').next().unwrap_or_default()
    }

    /// A field that this call has. Each has `device` and `thread`.
    pub fn text(&self, name: &str) -> &str {
        let value = self.0.split(' ').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        value.unwrap_or_else(|| panic!("{self:?} has no {name}"))
    }

    /// A field that is a number.
    pub fn number(&self, name: &str) -> u64 {
        self.text(name).parse().unwrap_or_else(|_| panic!("{name} is no number in {self:?}"))
    }

    /// Of a registration: whether peers may read the memory, as they may a node's region.
    pub fn is_remote(&self) -> bool {
        self.number("access") & (1 << 2) != 0
    }

    /// Of a registration: whether it asks for relaxed ordering.
    pub fn is_relaxed(&self) -> bool {
        self.number("access") & (1 << 20) != 0
    }
}

/// Calls, in order.
#[derive(Debug)]
pub struct Record(pub Vec<Entry>);

impl Record {
    /// A last line that is still being written is left out.
    pub(super) fn parse(text: &str) -> Self {
        let whole = text.split_inclusive('\n').filter_map(|it| it.strip_suffix('\n'));
        Self(whole.map(|it| Entry(it.to_owned())).collect())
    }

    /// The calls of one kind.
    pub fn of<'a>(&'a self, call: &'a str) -> impl Iterator<Item = &'a Entry> {
        self.0.iter().filter(move |it| it.call() == call)
    }

    /// The different values that a field has had, in order and with spaces between them.
    pub fn values(&self, call: &str, name: &str) -> String {
        Vec::from_iter(BTreeSet::from_iter(self.of(call).map(|it| it.text(name)))).join(" ")
    }

    /// The `connect` of each queue pair that has not been destroyed.
    pub fn live_pairs(&self) -> Vec<&Entry> {
        let mut live = BTreeMap::new();
        for entry in &self.0 {
            let pair = || (entry.text("device"), entry.text("pair"));
            match entry.call() {
                "connect" => live.insert(pair(), entry),
                "destroy" => live.remove(&pair()),
                _ => None,
            };
        }
        live.into_values().collect()
    }
}
