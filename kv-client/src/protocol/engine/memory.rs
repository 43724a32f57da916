//! A worker's waits for memory from the node.

use fabric::hooks::reached;
use layouts::{
    Run,
    control::{BlockSource, WholeGrant},
    index::KeyHash,
};

use super::{
    lane::SessionLane,
    stop::{Shortage, Stop},
    worker::Worker,
};
use crate::{
    Error,
    state::{Allocator, Answer, BlockList, SendGarbage, Session},
};

impl<L: SessionLane> Worker<L> {
    /// Gets a segment with the room that was lacking.
    pub async fn await_memory(
        &mut self,
        Shortage { contents, bytes }: Shortage,
    ) -> Result<(), Stop> {
        // An async call that is tried on its task's thread has no time at all. A request of its own
        // would stay open at the node, which would recall and clean for a caller that has gone.
        if self.deadline().limit().is_zero() {
            return Err(Stop::TimedOut);
        }
        // The node would ignore the request, or get it after the session had given it up.
        if self.session().is_halted() {
            return Ok(());
        }
        let number = self.inner.cx.request_segment(contents, bytes);
        let grant =
            self.await_answer(|it| it.is_satisfied(number), |it| it.collect(number)).await?;
        // With no grant, another lane took the spare that ended the wait. The work then asks again.
        grant.into_iter().for_each(|grant| self.inner.cx.segments.open(grant));
        Ok(())
    }

    /// Gets the whole segments of some large values, whose fates must then be reported. Each gets a
    /// result of its own.
    pub(crate) async fn await_whole_segments(
        &mut self,
        values: &[(KeyHash, u32)],
    ) -> Vec<Result<Option<WholeGrant>, Stop>> {
        if self.session().is_halted() {
            return Vec::new();
        }
        let request =
            |&(hash, count): &_| (self.inner.cx.request_whole_segments(hash, count), count);
        let mut results = Vec::new();
        for (number, count) in Vec::from_iter(values.iter().map(request)) {
            let has_come = |it: &Allocator| it.has_whole_answer(number);
            results.push(match self.await_answer(has_come, |it| it.collect_whole(number)).await {
                Ok(Some(grant)) if grant.segments.len() != count as usize => {
                    self.end_session("the node granted the wrong number of segments");
                    Err(Stop::Disconnected)
                }
                result => result,
            });
        }
        results
    }

    /// Borrows between `least` and `most` blocks, or after a suspension none. Their fate must then be reported.
    pub(crate) async fn await_blocks(
        &mut self,
        (least, most): (u32, u32),
        source: BlockSource,
    ) -> Result<Vec<Run>, Stop> {
        if self.session().is_halted() {
            return Ok(Vec::new());
        }
        let number = self.inner.cx.request_blocks((least, most), source);
        let has_come = |it: &Allocator| it.blocks.has_answer(number);
        Ok(self.await_answer(has_come, |it| it.blocks.collect(number)).await?.unwrap_or_default())
    }

    /// Has the session hold the blocks of the largest of some values, and of all if the node has them.
    /// False if it does not, and may not wait.
    #[cfg(feature = "cluster")]
    pub(crate) async fn reserve_blocks(
        &mut self,
        values: &[u32],
        may_wait: bool,
    ) -> Result<bool, Stop> {
        let spares = self.session().control().allocator.blocks.spares();
        let [least, most] = [values.iter().copied().max().unwrap_or(0), values.iter().sum()]
            .map(|it: u32| it.saturating_sub(spares));
        if most > 0 && may_wait {
            match self.await_blocks((least.max(1), most), BlockSource::Any).await {
                Err(Stop::Failed(Error::Full)) if least == 0 => {}
                result => self.keep_blocks(result?.into()),
            }
        }
        Ok(least == 0 || may_wait)
    }

    /// Gives the session blocks that were lent and are not needed yet.
    pub(crate) fn keep_blocks(&mut self, blocks: BlockList) {
        self.inner.cx.keep_blocks(blocks);
    }

    async fn await_answer<T>(
        &mut self,
        has_come: impl Fn(&Allocator) -> bool,
        collect: impl FnOnce(&mut Allocator) -> Answer<T>,
    ) -> Result<Option<T>, Stop> {
        reached("a call waited for memory");
        let messages_before = self.session().messages();
        let has_come = |it: &Session| has_come(&it.control().allocator);
        let mut in_time = true;
        while in_time && !self.session().is_halted() && !has_come(self.session()) {
            self.hand_over(SendGarbage::IfDue);
            in_time = self.wait_until(has_come).await;
        }
        // A recall that came before the answer is obeyed first. Obeyed later, it would take the
        // granted segment back, and this lane could ask for ever.
        self.hand_over(SendGarbage::IfDue);
        let session = self.session();
        let answer = collect(&mut session.control().allocator);
        match answer {
            _ if session.has_ended() => Err(Stop::Disconnected),
            Answer::Granted(grant) => Ok(Some(grant)),
            Answer::Refused => Err(Error::Full.into()),
            Answer::NotYet if in_time => Ok(None),
            // A node that has spoken is alive. It is short of memory, or waits for another client.
            Answer::NotYet if session.messages() > messages_before => Err(Stop::NoMemoryInTime),
            Answer::NotYet => Err(Stop::TimedOut),
        }
    }
}
