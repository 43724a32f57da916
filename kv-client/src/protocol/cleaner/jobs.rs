//! The background lane: it does the jobs that the node gives a client that writes.

use fabric::hooks::{Mistake, planted, reached};
use layouts::{
    SegmentId, Version,
    control::{Extent, Job, Keep, ToNode},
    index::{KeyHash, Slot},
};

use super::{
    blocks::{evacuate, verify_blocks},
    large_values::verify,
    sparing::spare,
    sweep::sweep,
    victim::{Cleaned, clean},
};
use crate::{
    protocol::{
        engine::{SessionLane, Stop, Worker},
        index::read_page,
    },
    state::SendGarbage,
};

/// Does jobs until the session ends, or is closing and has none. The deadline bounds each step.
pub async fn serve_jobs(worker: &mut Worker<impl SessionLane>) {
    let session = worker.session().clone();
    worker.become_cleaner();
    while !session.has_ended() {
        worker.deadline().renew();
        if worker.settle().await.is_err() {
            continue;
        }
        worker.hand_over(SendGarbage::IfDue);
        // A job that comes with the client's last segment must be taken before the client leaves.
        let (job, was_closing) = {
            let mut control = session.control();
            control.is_on_job = control.job.is_some();
            (control.job.take(), control.is_closing)
        };
        if let Some(job) = job {
            work(worker, job).await;
        }
        if was_closing || session.is_closing() {
            return;
        }
        // If the job's last batch timed out, the lane is still pinned. Asleep, it would hold back the
        // session's acknowledgements until the node fenced the client.
        if planted(Mistake::CleanerSleepsPinned) || worker.settle().await.is_ok() {
            worker.wait_until(|it| it.has_job() || it.is_closing()).await;
        }
    }
}

async fn work(worker: &mut Worker<impl SessionLane>, job: Job) {
    let result = match job {
        Job::Clean(victims, keep) => clean_all(worker, &victims, keep).await,
        Job::Verify(values, keep) => verify_all(worker, &values, keep).await,
        Job::VerifyBlocks(runs, keep) => verify_blocks(worker, &runs, keep).await,
        Job::Evacuate(runs) => evacuate(worker, &runs).await,
        Job::Census { from, pages } => census(worker, KeyHash(from), pages).await,
    };
    if let Err(Stop::Failed(error)) = &result {
        tracing::warn!("a cleaning job could not be finished: {error}");
    }
    worker.hand_over(SendGarbage::All);
    worker.count_cleaning();
    let session = worker.session().clone();
    worker.reports().send_cleaned(&mut session.control().outbox);
    session.send(ToNode::JobEnded { stuck: result.is_err() });
    session.control().is_on_job = false;
    worker.lane().send_messages();
}

/// A client that is closing finishes one victim, so even the shortest-lived does its share.
async fn clean_all(
    worker: &mut Worker<impl SessionLane>,
    victims: &[Extent],
    keep: Keep,
) -> Result<(), Stop> {
    let mut with_gaps = Vec::new();
    for &victim in victims {
        if keep == Keep::ReadInPlace && spare(worker, victim).await? {
            worker.reports().add_to_cleaned(ToNode::Spared(victim.segment));
        } else {
            match clean(worker, victim, keep).await? {
                cleaned if cleaned.has_gap => with_gaps.push((victim.segment, cleaned)),
                cleaned => report(worker, victim.segment, cleaned),
            }
        }
        // A sweep reads the whole index, so victims share one, unless a call waits for them.
        let (is_closing, is_awaited) = {
            let control = worker.session().control();
            (control.is_closing, control.allocator.is_awaited())
        };
        if is_closing {
            break;
        } else if is_awaited {
            sweep_all(worker, &mut with_gaps).await?;
        }
    }
    sweep_all(worker, &mut with_gaps).await
}

async fn sweep_all(
    worker: &mut Worker<impl SessionLane>,
    victims: &mut Vec<(SegmentId, Cleaned)>,
) -> Result<(), Stop> {
    let segments: Vec<_> = victims.iter().map(|it| it.0).collect();
    let Some((_, first)) = victims.first_mut() else { return Ok(()) };
    reached("a victim had a gap");
    first.moved_bytes = first.moved_bytes.saturating_add(sweep(worker, &segments).await?);
    victims.drain(..).for_each(|(segment, cleaned)| report(worker, segment, cleaned));
    Ok(())
}

fn report(worker: &mut Worker<impl SessionLane>, segment: SegmentId, cleaned: Cleaned) {
    let (session, Cleaned { moved_bytes, evicted_keys, .. }) = (worker.session().clone(), cleaned);
    worker.reports().add_to_cleaned(ToNode::Cleaned { segment, moved_bytes, evicted_keys });
    let mut control = session.control();
    if control.allocator.is_awaited() || session.geometry.shape().evicts {
        worker.reports().send_cleaned(&mut control.outbox);
    }
}

async fn verify_all(
    worker: &mut Worker<impl SessionLane>,
    values: &[(KeyHash, Version)],
    keep: Keep,
) -> Result<(), Stop> {
    for &(hash, version) in values {
        verify(worker, hash, version, keep).await?;
    }
    Ok(())
}

/// Counts the live bytes that some pages name, for a node whose garbage counts are incomplete.
async fn census(
    worker: &mut Worker<impl SessionLane>,
    from: KeyHash,
    pages: u32,
) -> Result<(), Stop> {
    let geometry = worker.session().geometry;
    let mut live = vec![0u32; geometry.segments() as usize];
    let mut cursor = Some(from);
    for _ in 0..pages {
        let Some(hash) = cursor else { break };
        worker.deadline().renew();
        let page = worker.pinned(async |section| read_page(section, hash).await).await?;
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
    worker.session().send(ToNode::Census { live, next: cursor.map(|hash| hash.0) });
    Ok(())
}
