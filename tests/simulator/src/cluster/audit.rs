//! Leads a cluster's run through its phases, and checks that it recovers from the faults.

use std::{rc::Rc, time::Duration};

use kv_client::{
    Error,
    simulation::{self, Audit, Outcome, ReplicaTransport, compare},
};
use layouts::{control::Access, index::KeyHash};
use membership::{Map, Stage};

use super::{Cluster, member::Member};
use crate::{
    calls::run_batch,
    model::Request,
    plan::{ClientPlan, MOST_CLIENTS},
    world::Phase,
};

/// How many leases the map may take to come to rest.
const PATIENCE: u64 = 200;

type Verdict<T = ()> = Result<T, String>;

pub async fn conduct(cluster: Rc<Cluster>) {
    let stage = &cluster.stage;
    let verdict = async {
        await_rest(&cluster).await?;
        stage.enter(Phase::Storm);
        stage.until(|| stage.finished.get() == stage.plan.clients.len()).await;
        let quiet =
            stage.faults_end.get().max(stage.now()) + 2 * stage.plan.lease + cluster.plan.skew;
        stage.executor.sleep(quiet - stage.now()).await;

        let plan = ClientPlan { access: Access::Write, lanes: 1, ..stage.plan.clients[0] };
        let auditor = Member::start(&cluster, MOST_CLIENTS, plan);
        // Nodes that are too small may not come to rest until keys have been deleted.
        if !cluster.plan.is_tight || stage.plan.shape.evicts {
            await_rest(&cluster).await?;
            inspect(&auditor).await?;
        } else {
            ask_all(&auditor, Request::Get, true).await?;
        }
        // A map that changes meanwhile may leave one in doubt.
        for tries_left in (0..8).rev() {
            match ask_all(&auditor, Request::Delete, false).await {
                Err(_) if tries_left > 0 && cluster.plan.is_tight => {}
                result => {
                    result?;
                    break;
                }
            }
        }
        await_rest(&cluster).await?;
        ask_all(&auditor, Request::Get, false).await?;
        ensure_empty(&auditor).await
    };
    match verdict.await {
        Ok(()) => stage.enter(Phase::Over),
        Err(why) => stage.fail(why),
    }
    stage.executor.halt();
}

/// Waits until every partition has all its copies in step, unless each of its members is gone.
async fn await_rest(cluster: &Cluster) -> Verdict {
    let (stage, etcd) = (&cluster.stage, &cluster.etcd);
    for _ in 0..4 * PATIENCE {
        let ((revision, map), all) = (etcd.map(), etcd.registrations());
        // A node with the only copy of something waits for an operator, and there is none.
        let mut running = cluster.present();
        running.retain(|it| it.waits_under.get() != Some(revision) || !map.has_loss());
        let is_done = all.len() == running.len()
            && running.iter().all(|node| all.iter().any(|it| it.id == node.id))
            && all.iter().all(|it| it.reports(map.number, &membership::Progress::Done));
        if is_done && map.next(&all, Duration::ZERO).is_none() && !map.has_notice {
            stage.executor.sleep(stage.plan.lease / 4).await;
            return judge_map(cluster, &map);
        }
        stage.executor.sleep(stage.plan.lease / 4).await;
    }
    Err(format!("the map does not come to rest: {:?}, {:?}", etcd.map(), etcd.registrations()))
}

fn judge_map(cluster: &Cluster, map: &Map) -> Verdict {
    let willing = map.nodes.iter().filter(|it| it.is_up && !it.is_draining).count();
    let least = if map.is_crowded { 1 } else { willing.min(map.replicas.into()) };
    let is_gone = |it: &u16| cluster.machine(map.node(*it).id).store.is_destroyed.get();
    let is_well = map.placements.iter().all(|it| match map.is_lost(it) {
        true => it.members().iter().all(is_gone),
        false => {
            it.stage == Stage::Settled && it.members().len() >= least
                || willing == 0 && it.members == 0
        }
    });
    is_well.then_some(()).ok_or_else(|| format!("the map is at rest, but unwell: {map:?}"))
}

async fn ask_all(auditor: &Rc<Member>, request: Request, may_fail: bool) -> Verdict {
    let stage = &auditor.cluster.stage;
    let calls: Vec<_> = (0..stage.plan.load.keys)
        .map(|it| (stage.history.borrow().key(it), request.clone()))
        .collect();
    for outcome in run_batch(auditor, 0, &calls).await {
        match outcome {
            Outcome::Failed(Error::Unavailable(_)) => {}
            Outcome::Pending | Outcome::Failed(_) if !may_fail => {
                return Err(format!("after the faults, a {request:?} gave {outcome:?}"));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Reads every key, scans, and compares the replicas until the writes of the dead are finished.
async fn inspect(auditor: &Rc<Member>) -> Verdict {
    ask_all(auditor, Request::Get, false).await?;
    match auditor.scan(0).await {
        Ok(()) | Err(Error::Unavailable(_)) => {}
        Err(error) => return Err(format!("a scan failed: {error}")),
    }
    let stage = &auditor.cluster.stage;
    let may_vanish = stage.plan.shape.evicts || stage.plan.load.expiring != Default::default();
    for may_differ in [true, may_vanish] {
        let mut transport = auditor.transport(0).await;
        for node in transport.map().nodes.iter().filter(|it| it.is_up) {
            let mut faults = Vec::new();
            let visit = |key, _, outcome| match outcome {
                Outcome::Present(_) | Outcome::Missing => {}
                Outcome::Rejected(_) if may_differ => {}
                other => faults.push((key, other)),
            };
            compare(&mut transport, node.id, visit)
                .await
                .map_err(|why| format!("a comparison failed: {why}"))?;
            faults.pop().map_or(Ok(()), |it| Err(format!("the replicas differ: {it:?}")))?;
        }
    }
    Ok(())
}

/// With every key deleted, no node may have one, nor any damage.
async fn ensure_empty(auditor: &Member) -> Verdict {
    let mut transport = auditor.transport(0).await;
    for (index, node) in (0..).zip(&transport.map().nodes).filter(|it| it.1.is_up) {
        let (mut cursor, mut audit, mut keys) = (Some(KeyHash(0)), Audit::default(), Vec::new());
        while let Some(hash) = cursor {
            let page = transport.with_worker(index, async |it| {
                simulation::scan_page(it, hash, b"", &mut keys).await?;
                simulation::audit_page(it, hash, simulation::Depth::Check, &mut audit).await
            });
            match page.await {
                Err(Error::NotApplied(_)) if !transport.is_late() => transport.pause().await,
                next => cursor = next.map_err(|why| format!("a check failed: {why}"))?,
            }
        }
        let lost = auditor.cluster.machine(node.id).world.host.stats().lost_segments;
        if !keys.is_empty() || !audit.damage.is_empty() || lost > 0 {
            return Err(format!(
                "{} is left with {keys:?}, {audit:?} and {lost} lost segments",
                node.address
            ));
        }
    }
    Ok(())
}
