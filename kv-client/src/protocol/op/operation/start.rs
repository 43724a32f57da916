//! An operation's first step, which asks the caches and posts nothing.
//!
//! A read asks its page's copy first, and needs no entry in the address cache where that has a guess. A
//! write asks the address cache first, because only an entry there lets it skip the check of its key.

use super::{Operation, Step};
use crate::{
    Call,
    protocol::{
        index::{Needs, Source},
        op::rules::{self, Change, Effect},
    },
    state::{Context, Guess, KeyId},
};

impl Operation {
    /// Starts to load what [`Self::start`] will read, so that the cache misses of a window overlap.
    /// Returns what the address cache knows the key by, if the call is likely to use that cache.
    #[inline(always)]
    pub(super) fn prefetch(&self, call: &Call<'_>, cx: &mut Context) -> Option<KeyId> {
        let (has_copy, writes) = (cx.prefetch_guess(self.lookup.hash()), call.kind.changes_key());
        cx.habits.note_call(writes);
        (writes || !has_copy || cx.habits.writes_often()).then(|| cx.identify(call.key))?
    }

    #[inline(always)]
    pub(super) fn start(&mut self, call: &Call<'_>, needs: Needs, cx: &mut Context) {
        self.step = Step::Look;
        if !(needs.cached_slot && self.start_at_cached_slot(call.key, cx)) {
            let guess = self.lookup.guess(cx);
            let is_clear = matches!(guess, Some(Guess::Word(..) | Guess::Vacancy(_)));
            if (is_clear || needs.cached_slot || !self.start_at_cached_slot(call.key, cx))
                && let Some(guess) = guess
            {
                self.lookup.start_from(guess, needs, cx);
            }
        }
        // An answer from a remembered word could be stale, so only a change is acted on.
        if matches!(self.lookup.source, Source::Cached | Source::Vacant)
            && let Effect::Change(change) = rules::decide(call, self.current_by_word())
        {
            self.plan(Step::Commit, change, cx);
        }
    }

    #[inline]
    fn start_at_cached_slot(&mut self, key: &[u8], cx: &Context) -> bool {
        self.id = self.id.or_else(|| cx.identify(key));
        let Some(cached) = self.id.and_then(|id| cx.cached_slot(id, self.lookup.hash())) else {
            return false;
        };
        self.lookup.start_at(cached.address, cached.word, Source::Cached, cx);
        // A cluster takes its tokens from the entries alone.
        self.id.take_if(|_| cached.is_copied && !cx.session.is_replica);
        true
    }

    /// Whether it stores its value because a cache shows the key as absent. If the key is there after
    /// all, it must neither fail for lack of memory nor send a bulk value for nothing.
    pub(super) fn is_unconfirmed_store(&self) -> bool {
        matches!(self.lookup.source, Source::Cached | Source::Vacant)
            && self.commit.change() == Change::Store
    }
}
