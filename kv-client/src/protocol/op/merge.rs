//! Makes one call of the increments of a window that follow one another on a key.
//!
//! The merged call adds their sum with one CAS, at which they all take effect, in order. Each is told
//! its own partial sum. If the merged call fails, is in doubt or is put off, so is each of them.
//!
//! Only the last sum is ever stored, so only the last increment gets the record's version. With that
//! version, the caller of an earlier one could swap a value that it has not seen. It gets a random one.

use fabric::{
    Cost,
    hooks::{Mistake, planted, reached},
};

use super::{
    holdup::Holdup,
    order::Predecessors,
    outcome::{CallResult, Outcome, Sink},
};
use crate::{
    Call, Error,
    protocol::engine::{WINDOW, indices},
    types::{Kind, Ttl},
};

/// A larger step is not merged. So a partial sum is less than 2^61 from the final one.
const LARGEST_STEP: u64 = (1 << 61) / WINDOW as u64;

/// Whether some part of a merged increment may overflow, if the whole comes to this.
pub fn may_overflow(sum: &Result<i64, Error>) -> bool {
    sum.as_ref().map_or_else(|it| *it == Error::Overflow, |it| it.unsigned_abs() > 1 << 62)
}

/// The step of an increment that can be merged, and what the others must have in common with it.
fn step(call: &Call<'_>) -> Option<(i64, (bool, Ttl))> {
    let Kind::Increment { by, keeps_expiry, .. } = call.kind else { return None };
    // With no time to live, each would find the key absent.
    (by.unsigned_abs() <= LARGEST_STEP && call.ttl != Ttl::After(0))
        .then_some((by, (keeps_expiry, call.ttl)))
}

/// The pending calls of a window, as they are carried out.
#[derive(Debug)]
pub struct Merged<'a> {
    /// A window of its own.
    pub calls: Vec<Call<'a>>,
    /// The window that they came from.
    pub originals: &'a [Call<'a>],
    /// For each of `calls`, the originals that it stands for.
    parts: Vec<u64>,
}

impl<'a> Merged<'a> {
    /// For each call, the one before it on its key, if the two can be merged.
    fn partners(calls: &[Call<'_>]) -> [Option<u8>; WINDOW] {
        let mut partners = [None; WINDOW];
        Predecessors::find_by_key(calls, &Sink::new(&mut Vec::new()), |index, found| {
            let Some((_, form)) = step(&calls[index]) else { return };
            let fits = |&it: &usize| step(&calls[it]).is_some_and(|it| it.1 == form);
            let previous = match planted(Mistake::MergePastOtherCall) {
                true => (0..index).filter(fits).rfind(|&it| calls[it].key == calls[index].key),
                false => found.on_key_of(index, calls),
            };
            partners[index] = previous.filter(fits).map(|it| it as u8);
        });
        partners
    }

    /// Whether any of a window's calls can be merged. It allocates nothing.
    pub fn is_possible(calls: &[Call<'_>]) -> bool {
        calls.len() > 1 && Self::partners(calls).iter().any(Option::is_some)
    }

    /// Takes those calls whose result is pending, and merges them if it may. `holdup` is why they were
    /// put off, if they were.
    pub fn new(originals: &'a [Call<'a>], results: &[CallResult], holdup: Option<Holdup>) -> Self {
        let may_merge =
            holdup != Some(Holdup::Overflow) && originals.iter().any(|it| it.kind.is_increment());
        let partners = if may_merge { Self::partners(originals) } else { [None; WINDOW] };
        let mut this = Self { calls: Vec::new(), originals, parts: Vec::new() };
        let mut places = [None::<usize>; WINDOW];
        for index in (0..originals.len()).filter(|&it| results[it].outcome.is_pending()) {
            let place = partners[index].and_then(|it| places[usize::from(it)]);
            if let Some(place) = place
                && let Call { kind: Kind::Increment { by, is_merged, .. }, .. } =
                    &mut this.calls[place]
            {
                reached("increments were merged");
                (*by, *is_merged) = (*by + merged_step(&originals[index]), true);
                this.parts[place] |= 1 << index;
            } else {
                let mut call = originals[index];
                if let Kind::Increment { is_contended, .. } = &mut call.kind {
                    *is_contended = holdup == Some(Holdup::Contention);
                }
                this.calls.push(call);
                this.parts.push(1 << index);
            }
            places[index] = place.or(Some(this.calls.len() - 1));
        }
        this
    }

    /// The originals that were merged into an earlier one.
    pub fn followers(&self) -> u64 {
        self.parts.iter().map(|&it| it & (it - 1)).sum()
    }

    /// Gives the originals their `results`, from those that its own calls have so far.
    pub fn spread(
        &self,
        own: &[CallResult],
        results: &mut [CallResult],
        mut random: impl FnMut() -> u64,
    ) {
        let mut unstored = None;
        for (&parts, CallResult { outcome, cost }) in self.parts.iter().zip(own) {
            let (mut cost, mut ahead) = (*cost, 0);
            if let Outcome::Counted(..) = outcome {
                ahead = indices(parts).skip(1).map(|it| merged_step(&self.originals[it])).sum();
            }
            let mut parts = indices(parts).peekable();
            while let Some(index) = parts.next() {
                results[index].outcome = match (outcome, parts.peek()) {
                    (&Outcome::Counted(sum, _), Some(&next)) => {
                        let version = unstored.get_or_insert_with(&mut random);
                        *version = version.wrapping_add(1).max(1);
                        let own = Outcome::Counted(sum - ahead, (*version).into());
                        ahead -= merged_step(&self.originals[next]);
                        own
                    }
                    _ => outcome.clone(),
                };
                results[index].cost += cost;
                cost = Cost::new(cost.round_trips, 0, 0);
            }
        }
    }
}

fn merged_step(call: &Call<'_>) -> i64 {
    step(call).expect("only increments are merged").0
}
