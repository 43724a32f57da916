//! The background lane: it does the jobs that the node gives a client that writes.

use layouts::{
    SegmentId, Version,
    control::{Extent, Job, Keep, ToNode},
    index::{KeyHash, Slot},
};

use super::{Conduit, Stop, Worker, clean::Pass};

impl<C: Conduit> Worker<C> {
    /// Does jobs until the session ends, or is closing and has none. The deadline bounds each step.
    pub async fn serve_jobs(&mut self) {
        let session = self.cx.session.clone();
        while !session.has_ended() {
            self.deadline.renew();
            if self.settle().await.is_err() {
                continue;
            }
            self.tidy(false);
            let (job, is_closing) = {
                let mut ledger = session.ledger();
                (ledger.job.take(), ledger.is_closing)
            };
            if let Some(job) = job {
                self.work(job).await;
            }
            if is_closing || session.ledger().is_closing {
                return;
            }
            let is_ready = || {
                let ledger = session.ledger();
                ledger.job.is_some()
                    || ledger.is_closing
                    || self.cx.is_recalled()
                    || session.has_ended()
            };
            self.conduit.wait_until(is_ready, &mut self.deadline).await;
        }
    }

    async fn work(&mut self, job: Job) {
        let result = match job {
            Job::Clean(victims, keep) => self.clean_all(&victims, keep).await,
            Job::Verify(values, keep) => self.verify_all(&values, keep).await,
            Job::Census { from, pages } => self.census(KeyHash(from), pages).await,
        };
        if let Err(Stop::Failed(error)) = &result {
            tracing::warn!("a cleaning job could not be finished: {error}");
        }
        if !self.cx.is_pinned() {
            self.tidy(true);
        }
        self.cx.session.ledger().outbox.append(&mut self.cx.cleaned);
        self.cx.session.send(ToNode::JobEnded { stuck: result.is_err() });
        self.conduit.flush();
    }

    /// A client that is closing finishes one victim, so even the shortest-lived does its share.
    async fn clean_all(&mut self, victims: &[Extent], keep: Keep) -> Result<(), Stop> {
        for &victim in victims {
            let Pass { moved_bytes, evicted_keys, .. } = self.clean(victim, keep).await?;
            self.cx.cleaned.push(ToNode::Cleaned {
                segment: victim.segment,
                moved_bytes,
                evicted_keys,
            });
            let mut ledger = self.cx.session.ledger();
            if ledger.supply.is_awaited() || self.cx.geometry.shape().evicts {
                ledger.outbox.append(&mut self.cx.cleaned);
            }
            if ledger.is_closing {
                break;
            }
        }
        Ok(())
    }

    async fn verify_all(&mut self, values: &[(KeyHash, Version)], keep: Keep) -> Result<(), Stop> {
        for &(hash, version) in values {
            self.verify(hash, version, keep).await?;
        }
        Ok(())
    }

    /// Counts the live bytes that some pages name.
    async fn census(&mut self, from: KeyHash, pages: u32) -> Result<(), Stop> {
        let geometry = self.cx.geometry;
        let mut live = vec![0u32; geometry.segments() as usize];
        let mut cursor = Some(from);
        for _ in 0..pages {
            let Some(hash) = cursor else { break };
            self.deadline.renew();
            let page = self.call(async |this| this.read_page(hash).await).await?;
            let records =
                page.slots_where(Slot::is_live).map(|(_, it)| (it.address(), it.class().bytes()));
            for (address, bytes) in records.chain([(page.leaf.page, geometry.page_bytes())]) {
                if let Some(segment) = geometry.segment_of(address) {
                    live[segment.index()] = live[segment.index()].saturating_add(bytes);
                }
            }
            cursor = page.leaf.node.next_hash();
        }
        let live = (0..).map(SegmentId).zip(live).filter(|&(_, bytes)| bytes > 0).collect();
        self.cx.session.send(ToNode::Census { live, next: cursor.map(|hash| hash.0) });
        Ok(())
    }
}
