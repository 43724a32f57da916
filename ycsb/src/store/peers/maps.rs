//! DashMap and papaya: sized in advance, and with a faster hash than their default.

use anyhow::{Result, bail};
use dashmap::DashMap;
use foldhash::fast::RandomState;

use super::{Answers, NO_VERSIONS, Peer};
use crate::{
    Plan,
    store::{Call, Session, Store},
};

pub struct Dash(DashMap<Box<[u8]>, Box<[u8]>, RandomState>);

impl Dash {
    pub fn new(plan: &Plan) -> Self {
        Self(DashMap::with_capacity_and_hasher(plan.footprint().0 as usize, RandomState::default()))
    }
}

impl Store for Dash {
    const NAME: &str = "dashmap";

    fn session(&self) -> Result<impl Session> {
        super::session(self)
    }
}

impl Peer for &Dash {
    #[inline]
    fn answer<'a>(
        &mut self,
        calls: impl ExactSizeIterator<Item = Call<'a>> + Clone,
        answers: &mut Answers,
    ) -> Result<()> {
        for call in calls {
            match call {
                Call::Get(key) => answers.read(self.0.get(key).as_deref().map(|value| &**value)),
                Call::Put(key, value) => {
                    // In place where it can be, which allocates nothing.
                    let fitting = self.0.get_mut(key).filter(|old| old.len() == value.len());
                    if fitting.map(|mut old| old.copy_from_slice(value)).is_none() {
                        self.0.insert(key.into(), value.into());
                    }
                    answers.written();
                }
                Call::CompareAndSwap(..) => bail!(NO_VERSIONS),
            }
        }
        Ok(())
    }
}

pub struct Papaya(papaya::HashMap<Box<[u8]>, Box<[u8]>, RandomState>);

impl Papaya {
    pub fn new(plan: &Plan) -> Self {
        let records = plan.footprint().0 as usize;
        Self(papaya::HashMap::with_capacity_and_hasher(records, RandomState::default()))
    }
}

impl Store for Papaya {
    const NAME: &str = "papaya";

    fn session(&self) -> Result<impl Session> {
        super::session(self)
    }
}

impl Peer for &Papaya {
    #[inline]
    fn answer<'a>(
        &mut self,
        calls: impl ExactSizeIterator<Item = Call<'a>> + Clone,
        answers: &mut Answers,
    ) -> Result<()> {
        let map = self.0.pin();
        for call in calls {
            match call {
                Call::Get(key) => answers.read(map.get(key).map(|value| &**value)),
                Call::Put(key, value) => {
                    map.insert(key.into(), value.into());
                    answers.written();
                }
                Call::CompareAndSwap(..) => bail!(NO_VERSIONS),
            }
        }
        Ok(())
    }
}
