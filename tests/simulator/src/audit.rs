//! Leads a run through its phases, and checks that the store recovers from the faults.

use std::rc::Rc;

use fabric::hooks::{control::REACHED, reached};
use kv_client::{
    Call, Error,
    simulation::{Audit, CallResult, Outcome, Sink, WINDOW},
};
use layouts::{SegmentId, record};

use crate::{
    client::Client,
    executor::Time,
    model::{Bytes, Request},
    plan::{ClientPlan, MOST_CLIENTS, Odds},
    world::{Phase, World},
};

/// The key whose record some runs damage. It is no part of the history.
pub const DAMAGED_KEY: &[u8] = b"damaged";
/// The free segments that a node of this size keeps for cleaning.
const RESERVE: u64 = 4;
/// Pages and records, fresh and moved, may each have one segment that is partly filled.
const PARTLY_FILLED: u64 = 2;

type Verdict<T = ()> = Result<T, String>;

pub async fn conduct(world: Rc<World>) {
    let plan = ClientPlan { lanes: 1, ..world.plan.clients[0] };
    let new_client = || Client::new(&world, MOST_CLIENTS, plan, world.executor.new_process());
    let verdict = async {
        if world.plan.faults.damage {
            damage(&new_client()).await?;
        }
        world.enter(Phase::Storm);
        await_clients(&world).await;
        // A client whose machine vanished is found out by a ping, a lease later, and what
        // expires does so within two.
        let quiet = world.faults_end.get().max(world.now()) + 5 * world.plan.lease / 2;
        world.executor.sleep(quiet - world.now()).await;

        let auditor = new_client();
        inspect(&auditor).await?;
        empty(&auditor).await?;
        world.enter(Phase::Proof);
        await_clients(&world).await;
        if world.plan.shape.evicts {
            admit_crowd(&auditor).await?;
        }
        if world.plan.load.expiring != Odds::default() {
            fill_and_let_expire(&auditor).await?;
        }
        if world.plan.shape.evicts { overfill(&auditor).await } else { fill(&auditor).await }
    };
    match verdict.await {
        Ok(()) => world.enter(Phase::Over),
        Err(why) => world.fail(why),
    }
    world.executor.halt();
}

async fn await_clients(world: &World) {
    world.until(|| world.finished.get() == world.plan.clients.len()).await;
    world.finished.set(0);
}

/// How often a write has been refused because its page could not be split.
pub fn refusals_at_depth_cap() -> u64 {
    REACHED.with_borrow(|it| it.get("the directory was at its depth cap").copied().unwrap_or(0))
}

/// Whether the index, which never shrinks, leaves no room for records that can be counted on.
pub fn is_all_index(audit: &Audit, world: &World) -> bool {
    let needed = page_segments(audit, world) + RESERVE + PARTLY_FILLED;
    needed > world.geometry.segments().into()
}

/// A split needs two pages side by side, so a segment may be left with room for one.
fn page_segments(audit: &Audit, world: &World) -> u64 {
    let page = u64::from(world.geometry.page_bytes());
    audit.index_bytes / page / (u64::from(world.geometry.segment_bytes()) / page - 1)
}

/// One call outside the history.
async fn call(client: &Rc<Client>, call: Call<'_>) -> Outcome {
    let (mut results, mut values) = ([CallResult::default()], Vec::new());
    _ = client
        .run(0, async |it| {
            kv_client::simulation::run_calls(
                it,
                &mut Vec::new(),
                &[call],
                &mut results,
                Sink::new(&mut values),
            )
            .await
        })
        .await;
    results[0].outcome.clone()
}

/// Stores a record and flips a bit of its version or its value. Cleaning must carry it along.
async fn damage(client: &Rc<Client>) -> Verdict {
    let world = &client.world;
    let outcome = call(client, Call::put(DAMAGED_KEY, b"value")).await;
    client.close().await;
    let log = world.geometry.segment_start(SegmentId(0));
    let mut bytes = vec![0; (world.region.bytes() - log.0) as usize];
    world.region.read(log, &mut bytes).map_err(|error| error.to_string())?;
    let key = bytes.windows(DAMAGED_KEY.len()).position(|it| it == DAMAGED_KEY);
    let key = key.ok_or_else(|| format!("the first put stored nothing: {outcome:?}"))?;
    let at = if world.rng().bool() { key + DAMAGED_KEY.len() } else { key - 8 };
    reached("a record was damaged");
    world.region.write(log + at as u32, &[bytes[at] ^ 1]).map_err(|error| error.to_string())?;
    world.durable.flush(&world.region, log + at as u32, 1);
    Ok(())
}

/// Makes one request of every key of the workload. Each must be answered.
async fn ask_all(auditor: &Rc<Client>, request: Request) -> Verdict<Vec<Outcome>> {
    let world = &auditor.world;
    let call = |number| (world.history.borrow().key(number), request.clone());
    let (calls, mut outcomes): (Vec<_>, _) =
        ((0..world.plan.load.keys).map(call).collect(), vec![]);
    for window in calls.chunks(WINDOW / 4) {
        outcomes.extend(auditor.run_calls(0, window).await);
    }
    match outcomes.iter().find(|it| matches!(it, Outcome::Pending | Outcome::Failed(_))) {
        Some(outcome) => Err(format!("after the faults, a {request:?} gave {outcome:?}")),
        None => Ok(outcomes),
    }
}

/// Checks the index and the node's segment table, and that the store has this many keys.
async fn audit_index(auditor: &Rc<Client>, keys: usize) -> Verdict<Audit> {
    let audit = auditor.audit(0).await.map_err(|why| format!("a check failed: {why:?}"))?;
    match auditor.world.host.stats().lost_segments {
        0 if audit.keys == keys as u64 => Ok(audit),
        0 if audit.keys < keys as u64 && auditor.world.plan.shape.evicts => Ok(audit),
        0 => Err(format!("the index has {} keys, and calls find {keys}", audit.keys)),
        lost => Err(format!("{lost} segments are lost")),
    }
}

async fn inspect(auditor: &Rc<Client>) -> Verdict {
    let outcomes = ask_all(auditor, Request::Get).await?;
    let present = outcomes.iter().filter(|it| **it != Outcome::Missing).count();
    auditor.scan(0, b"").await.map_err(|why| format!("a scan failed: {why:?}"))?;
    let damaged = usize::from(auditor.world.plan.faults.damage);
    match audit_index(auditor, present + damaged).await?.damage.len() {
        found if found == damaged => Ok(()),
        found => Err(format!("{damaged} records were damaged, and a check found {found}")),
    }
}

async fn empty(auditor: &Rc<Client>) -> Verdict {
    ask_all(auditor, Request::Delete).await?;
    if auditor.world.plan.faults.damage {
        let get = call(auditor, Call::get(DAMAGED_KEY)).await;
        let outcomes = [get, call(auditor, Call::delete(DAMAGED_KEY)).await];
        if !matches!(outcomes, [Outcome::Failed(Error::Corrupt(_)), Outcome::Deleted]) {
            return Err(format!("a get and a delete of the damaged key gave {outcomes:?}"));
        }
    }
    audit_index(auditor, 0).await.map(drop)
}

/// Puts a new key with a value that takes this much room, if it is plain. Says whether there was any.
async fn put_new(auditor: &Rc<Client>, room: usize, ttl: Option<Time>) -> Verdict<bool> {
    const KEY_BYTES: usize = 5;
    let value_bytes = (room - record::HEADER_BYTES - KEY_BYTES).saturating_sub(8);
    let put = Request::Put(Bytes(vec![b'f'; value_bytes].into()));
    let put = ttl.map_or(put.clone(), |ttl| Request::Until(ttl, put.into()));
    for _ in 0..1000 {
        let (key, refusals) =
            (auditor.world.history.borrow_mut().add_key(KEY_BYTES), refusals_at_depth_cap());
        match &auditor.run_calls(0, &[(key, put.clone())]).await[0] {
            Outcome::Written(_) => return Ok(true),
            Outcome::Failed(Error::Full) if refusals_at_depth_cap() > refusals => {}
            Outcome::Failed(Error::Full) => return Ok(false),
            outcome => return Err(format!("after the faults, a put gave {outcome:?}")),
        }
    }
    Err("every page is at the depth cap".to_owned())
}

/// Has a client for each segment put one byte and stay. That must cost an empty cache no key.
async fn admit_crowd(auditor: &Rc<Client>) -> Verdict {
    let world = &auditor.world;
    let segments = u64::from(world.geometry.segments());
    let needed = page_segments(&audit_index(auditor, usize::MAX).await?, world) + RESERVE;
    // Each of the crowd leaves a record.
    let records =
        segments * u64::from(record::MIN_BYTES) / u64::from(world.geometry.segment_bytes());
    if needed + records + PARTLY_FILLED > segments * 2 / 3 {
        return Ok(());
    }
    reached("a crowd wrote to a cache");
    let (plan, evicted) =
        (ClientPlan { is_mapped: false, ..auditor.plan }, world.host.stats().evicted_keys);
    let mut crowd = Vec::new();
    for number in 0..segments as u8 {
        let client = Client::new(world, MOST_CLIENTS, plan, world.executor.new_process());
        match call(&client, Call::put(&[b'+', number], b"1")).await {
            Outcome::Written(_) => crowd.push((client, number)),
            Outcome::Failed(Error::Full) if refusals_at_depth_cap() > 0 => client.close().await,
            outcome => return Err(format!("the put of one of a crowd gave {outcome:?}")),
        }
    }
    let stats = world.host.stats();
    for (client, number) in crowd {
        call(&client, Call::delete(&[b'+', number])).await;
        client.close().await;
    }
    match stats.evicted_keys - evicted {
        0 => Ok(()),
        keys => Err(format!("a crowd that wrote next to nothing cost {keys} keys: {stats:?}")),
    }
}

/// Leaves keys that nobody asks for again. Their memory must come back all the same.
async fn fill_and_let_expire(auditor: &Rc<Client>) -> Verdict {
    let (world, segment) = (&auditor.world, auditor.world.geometry.segment_bytes() as usize);
    for room in [segment, segment / 2, 5 * segment / 2, segment, segment] {
        put_new(auditor, room, Some(world.plan.lease)).await?;
    }
    world.executor.sleep(2 * world.plan.lease).await;
    Ok(())
}

/// Gives a store that evicts twice its size, and more while a large value is left: a reference byte
/// that is wrong gives one another life. No write may fail.
async fn overfill(auditor: &Rc<Client>) -> Verdict {
    let (world, segment) = (&auditor.world, auditor.world.geometry.segment_bytes() as usize);
    let rounds = 2 * world.geometry.segments();
    for round in (0..3 * rounds).take_while(|&it| it < rounds || world.host.stats().large_bytes > 0)
    {
        let room = if round < 3 { 3 * segment / 2 } else { segment };
        if !put_new(auditor, room, None).await? {
            let audit = audit_index(auditor, usize::MAX).await?;
            let needed = page_segments(&audit, world) + RESERVE + PARTLY_FILLED + 2;
            let has_no_room = needed > world.geometry.segments().into();
            return if has_no_room {
                Ok(())
            } else {
                Err(format!("a cache was full: {:?}", world.host.stats()))
            };
        }
    }
    audit_index(auditor, usize::MAX).await?;
    match world.host.stats().large_bytes {
        0 => Ok(()),
        bytes => Err(format!("{bytes} bytes of large values were never evicted")),
    }
}

/// Fills the store with records that divide a segment evenly, and accounts for every byte.
async fn fill(auditor: &Rc<Client>) -> Verdict {
    let (world, geometry) = (&auditor.world, auditor.world.geometry);
    let slots = geometry.page_slots() << geometry.shape().depth_cap;
    let per_segment = if slots >= 8 * geometry.segments() { 1 << world.rng().u32(..3) } else { 1 };
    let mut keys = 0;
    while put_new(auditor, (geometry.segment_bytes() / per_segment) as usize, None).await? {
        keys += 1;
    }

    let (audit, stats) = (audit_index(auditor, keys).await?, world.host.stats());
    let dead = stats.used_bytes as i64 - (audit.live_bytes + audit.index_bytes) as i64;
    let filled = audit.live_bytes / stats.segment_bytes + page_segments(&audit, world);
    let withheld = stats.cleaning_segments + stats.retired_segments;
    let is_all_used = withheld == 0 && stats.free_segments <= RESERVE;
    if dead != 0 || !is_all_used || filled + RESERVE + PARTLY_FILLED < stats.segments {
        return Err(format!("the store is full with {dead} dead bytes: {audit:?}, {stats:?}"));
    }
    Ok(())
}
