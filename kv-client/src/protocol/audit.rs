//! Counts what the index holds, and checks it, a page at a time while others work.

use std::collections::HashMap;

use layouts::{
    Address,
    index::{KeyHash, Slot},
};

use super::{
    Conduit, Stop, Worker,
    walk::{Page, Part, Reading},
};
use crate::Damage;

/// What some pages hold.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Survey {
    pub keys: u64,
    pub live_bytes: u64,
    pub index_bytes: u64,
    pub slots: u64,
    pub damage: Vec<Damage>,
    /// The keys and addresses of live records too large to check with their page.
    pub unchecked: Vec<(Vec<u8>, u64)>,
}

impl<C: Conduit> Worker<C> {
    /// Adds the page that serves `hash` to a survey, with its damage if `checks`. Returns the hash
    /// to go on from. After an error, it has added nothing.
    pub async fn survey_page(
        &mut self,
        hash: KeyHash,
        checks: bool,
        survey: &mut Survey,
    ) -> Result<Option<KeyHash>, Stop> {
        self.call(async |this| {
            let page = loop {
                let page = this.read_page(hash).await?;
                if !checks || this.check(&page, survey).await? {
                    break page;
                }
            };
            for (_, word) in page.slots_where(Slot::is_live) {
                survey.keys += 1;
                survey.live_bytes += u64::from(word.class().bytes());
            }
            survey.index_bytes += u64::from(this.cx.geometry.page_bytes());
            survey.slots += page.slots.len() as u64;
            Ok(page.leaf.node.next_hash())
        })
        .await
    }

    /// Adds the damage in a page to a survey, or else says that it must be read again.
    async fn check(&mut self, page: &Page, survey: &mut Survey) -> Result<bool, Stop> {
        let named: Vec<_> = page.slots_where(Slot::names_record).collect();
        let (mut damage, mut unchecked) = (Vec::new(), Vec::new());
        let (mut positions, mut pairs) = (HashMap::new(), Vec::new());
        damage.extend(page.has_bad_header.then_some(Damage::Page(page.leaf.page.0)));
        let visit = |index: usize, reading: Reading<'_>| {
            let (position, word) = named[index];
            match reading {
                // Nothing depends on a deleted record but the key that it names.
                Reading::Damaged(key) if word.is_live() || key.is_none() => {
                    let Address(address) = word.address();
                    damage.push(Damage::Record { address, key });
                }
                Reading::Damaged(_) => {}
                Reading::Sound { key, .. } => {
                    if word.is_live() && !Part::Whole.covers(word) {
                        unchecked.push((key.to_vec(), word.address().0));
                    }
                    let other = positions.insert(key.to_vec(), position);
                    pairs.extend(other.map(|other| (key.to_vec(), [other, position])));
                }
            }
        };
        let is_current = self.read_records(page.leaf, &named, Part::Whole, visit).await?;

        // A READ is no snapshot: the key may have left one slot for good and taken the other.
        for (key, pair) in pairs {
            self.batch.clear();
            let address = |position| self.cx.geometry.slot_address(page.leaf.page, position as u32);
            let words = pair.map(|position| self.batch.read(address(position), 8));
            self.slow_round().await?;
            if words.iter().all(|&span| Slot(self.batch.word(span)).names_record()) {
                damage.push(Damage::DuplicateKey(key));
            }
        }
        if is_current {
            survey.damage.append(&mut damage);
            survey.unchecked.append(&mut unchecked);
        }
        Ok(is_current)
    }
}
