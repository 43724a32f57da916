//! Blocks from the time that they are lent until their writer says what has become of them.

use fabric::hooks::reached;
use layouts::{BlockSet, ClientId, Moment, Run};

use super::{Blocks, Lot};
use crate::node::state::{age::Age, segments::Segments};

impl Blocks {
    /// Lends so many blocks, which there must be. Holes go first if they may, so that free segments stay whole.
    pub fn lend(
        &mut self,
        client: ClientId,
        mut count: u32,
        takes_holes: bool,
        segments: &mut Segments,
    ) -> Vec<Run> {
        let mut runs = Vec::new();
        while count > 0 {
            let (id, free) = match self.with_holes.first().filter(|_| takes_holes) {
                Some(id) => (*id, self.all[id].free),
                None => segments
                    .take_for_blocks()
                    .map(|id| (id, self.whole(id)))
                    .expect("they were counted"),
            };
            let mut lent = BlockSet::NONE;
            for mut run in self.geometry.runs(id, free) {
                let run = run.take(count);
                (lent, count) = (lent | self.geometry.locate(run).1, count - run.count);
                runs.push(run);
                if count == 0 {
                    break;
                }
            }
            self.change(id, segments, |it| (it.free, it.lent) = (free - lent, it.lent | lent));
            let own = self.loans.entry(client).or_default().entry(id).or_default();
            *own = *own | lent;
        }
        runs
    }

    /// The clients that have been lent some.
    pub fn borrowers(&self) -> impl Iterator<Item = ClientId> {
        self.loans.keys().copied()
    }

    pub fn has_lent_to(&self, client: ClientId) -> bool {
        self.loans.contains_key(&client)
    }

    /// All that a client has been lent.
    pub fn lots_of(&self, client: ClientId) -> Vec<Lot> {
        self.loans.get(&client).into_iter().flatten().map(|(&id, &set)| (id, set)).collect()
    }

    /// Ends the loan of some blocks, unless the client does not have them all. Each then needs
    /// [`Self::take_unused`] or [`Self::take_written`].
    pub fn end_loan(&mut self, client: ClientId, (id, set): Lot) -> Option<()> {
        let loan = self.loans.get_mut(&client)?;
        let own = loan.get_mut(&id).filter(|it| (set - **it).is_empty())?;
        *own = *own - set;
        if own.is_empty() && loan.remove(&id).is_some() && loan.is_empty() {
            self.loans.remove(&client);
        }
        Some(())
    }

    pub fn take_unused(&mut self, (id, set): Lot, segments: &mut Segments) {
        self.change(id, segments, |it| {
            (it.lent, it.free) = (it.lent - set, it.free | set);
            (it.doubted, it.died_early) = (it.doubted - set, it.died_early - set);
        });
    }

    /// With no expiry, it is not known whether a slot has named them.
    pub fn take_written(
        &mut self,
        (id, set): Lot,
        age: Age,
        expiry: Option<Moment>,
        segments: &mut Segments,
    ) {
        let clock = segments.clock;
        let dead = self.change(id, segments, |it| {
            let dead = it.died_early & set;
            (it.lent, it.used, it.died_early) = (it.lent - set, it.used | set, it.died_early - set);
            it.add_to_cohort(set, age, &clock);
            match expiry {
                Some(expiry) => it.note_expiry(expiry),
                None => it.doubted = it.doubted | set,
            }
            dead
        });
        if !dead.is_empty() {
            reached("blocks died before their writer reported them");
            self.note_dead((id, dead), segments);
        }
    }
}
