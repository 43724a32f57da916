//! What the clients do: random calls while faults strike, and then a proof that they still work.

use std::{cell::Cell, rc::Rc};

use fabric::hooks::reached;
use kv_client::{
    Error,
    simulation::{Outcome, Stop},
};
use layouts::{Format, Geometry, Shape, control::Access, record::Size};

use crate::{
    audit,
    calls::{self, Store},
    client::Client,
    executor::{MICROSECOND, Process, Time},
    history::Key,
    model::{Bytes, Request},
    plan::{ClientPlan, Load, Odds, spread},
    world::{Phase, Stage, World},
};

/// A time to live that no run reaches. Any other is at most two leases.
const AGES: Time = 1 << 50;

/// Keeps one of the plan's clients running, in a new process whenever the last has ended.
pub async fn supervise(world: Rc<World>, place: usize) {
    world.until(|| world.phase() >= Phase::Storm).await;
    while world.phase() < Phase::Proof {
        let process = world.executor.new_process();
        let client = Client::new(&world, place, world.plan.clients[place], process);
        world.executor.spawn(process, live(client));
        world.until(|| world.executor.is_dead(process)).await;
    }
}

async fn live(client: Rc<Client>) {
    let world = &client.world;
    let count_as_finished = || {
        world.finished.set(world.finished.get() + 1);
        world.executor.notify(&world.changed);
    };
    on_every_lane(&client, storm).await;
    calls::await_windows(&*client).await;
    if world.phase() > Phase::Storm {
        count_as_finished();
        world.until(|| world.phase() == Phase::Proof).await;
        on_every_lane(&client, prove).await;
        count_as_finished();
        if client.plan.lifetime.is_none() {
            // It stays, idle, and must give its memory back when asked.
            return;
        }
    }
    client.close().await;
    world.executor.kill(client.process);
    world.executor.notify(&world.changed);
}

async fn on_every_lane<F: Future<Output = ()> + 'static>(
    client: &Rc<Client>,
    work: impl Fn(Rc<Client>, usize) -> F,
) {
    let all = (0..client.plan.lanes).map(|lane| work(client.clone(), lane));
    in_threads(&client.world.stage, client.process, all).await;
}

/// Runs each as a task of a process, and waits for them all.
pub async fn in_threads(
    stage: &Rc<Stage>,
    process: Process,
    all: impl ExactSizeIterator<Item = impl Future<Output = ()> + 'static>,
) {
    let running = Rc::new(Cell::new(all.len()));
    for work in all {
        let (running, world) = (running.clone(), stage.clone());
        stage.executor.spawn(process, async move {
            work.await;
            running.set(running.get() - 1);
            world.executor.notify(&world.changed);
        });
    }
    stage.until(|| running.get() == 0).await;
}

/// Pauses between two batches. Says whether the storm goes on.
pub async fn think(world: &Stage, plan: &ClientPlan) -> bool {
    world.executor.sleep(world.delay(plan.think, Odds::default())).await;
    if world.phase() == Phase::Storm && world.history.borrow().calls >= world.plan.load.calls {
        world.enter(Phase::Calm);
    }
    world.phase() == Phase::Storm
}

async fn storm(client: Rc<Client>, lane: usize) {
    let (world, load) = (&client.world, &client.world.plan.load);
    for _ in 0..client.plan.lifetime.unwrap_or(u32::MAX) {
        if !think(world, &client.plan).await {
            return;
        }
        if !world.strikes(load.scan) {
            make_calls(&client, lane, client.plan.access).await;
            continue;
        }
        let choice = world.rng().u32(..4);
        let result = match choice {
            0 => client.audit(lane).await.map(drop),
            1 => client.scan(lane, b"1").await,
            _ => client.scan(lane, b"").await,
        };
        if let Err(Stop::Failed(error)) = result {
            world.fail(format_args!("a scan or a check failed: {error}"));
        }
    }
}

/// Makes some random calls.
pub async fn make_calls(store: &Rc<impl Store>, lane: usize, access: Access) {
    let (stage, calls) = (store.stage(), batch(store.stage(), access));
    // An empty batch counts as a call, and so brings the storm nearer to its end.
    match !calls.is_empty() && stage.strikes(stage.plan.load.as_tasks) {
        true => calls::run_as_tasks(store, lane, &calls).await,
        false => _ = calls::run_batch(store, lane, &calls).await,
    }
}

/// With every other key deleted, a lane must be able to put, get and delete one of its own.
async fn prove(client: Rc<Client>, lane: usize) {
    let world = &client.world;
    let key = world.history.borrow_mut().add_key(1);
    if client.plan.access == Access::Read {
        reached("a client only read");
        let outcomes = client.run_calls(lane, &[(key, Request::Get)]).await;
        return assert_eq!(outcomes, [Outcome::Missing], "after the faults");
    }
    let requests = [Request::Put(Bytes(b"proof"[..].into())), Request::Get, Request::Delete];
    let refusals = audit::refusals_at_depth_cap();
    let outcomes = client.run_calls(lane, &requests.map(|it| (key.clone(), it))).await;
    match outcomes[..] {
        [Outcome::Written(_), Outcome::Value(..), Outcome::Deleted] => {}
        [Outcome::Written(_), _, Outcome::Missing] if world.plan.shape.evicts => {}
        [Outcome::Failed(Error::Full), Outcome::Missing, Outcome::Missing]
            if audit::refusals_at_depth_cap() > refusals
                || client.audit(lane).await.is_ok_and(|it| audit::is_all_index(&it, world)) => {}
        _ => world.fail(format_args!("after the faults, a put, get and delete gave {outcomes:?}")),
    }
}

pub fn batch(world: &Stage, access: Access) -> Vec<(Key, Request)> {
    let (load, history) = (&world.plan.load, world.history.borrow());
    let size = world.rng().usize(1..=load.longest_batch);
    let mut calls: Vec<(Key, Request)> = Vec::new();
    for _ in 0..size {
        let key = history.key(key_number(load, history.calls, world));
        let request = request(&key, u64::from(history.calls) + calls.len() as u64, world);
        let request =
            if access == Access::Read && request.writes() { Request::Get } else { request };
        let same = calls.iter().filter(|(other, _)| other.number == key.number).count();
        if history.has_room(&key, same + 1, request.writes()) {
            calls.push((key, request));
        }
    }
    calls
}

fn key_number(load: &Load, calls: u32, world: &Stage) -> usize {
    let mut rng = world.rng();
    if load.hot.hit(&mut rng) {
        return rng.usize(..load.hot_keys);
    }
    let first = (load.keys - load.window) * calls.min(load.calls) as usize / load.calls as usize;
    first + rng.usize(..load.window)
}

/// `serial` makes the value differ from every other.
fn request(key: &Key, serial: u64, world: &Stage) -> Request {
    let (load, mut rng) = (&world.plan.load, world.rng());
    let version = world.history.borrow().recent_versions(key)[usize::from(rng.u32(..4) == 0)];
    let (mut width, mut style) = (rng.usize(..=load.longest_value), rng.u32(..32));
    if load.large.hit(&mut rng) {
        let segment = world.plan.shape.segment_bytes as usize;
        // In such small segments, a long key leaves a head little room.
        let geometry =
            Geometry::new(Shape { format: Format::V2, region_bytes: 1 << 20, ..world.plan.shape });
        let limit = Size::limit(key.name.len(), &geometry.expect("a plan's shape is possible"));
        (width, style) = (rng.usize(segment - 40..=3 * segment).min(limit), 1);
    }
    let value = || {
        let digits = format!("{serial}00");
        let mut value =
            vec![if style < 4 { b'x' } else { b'0' }; width.saturating_sub(digits.len())];
        // Each stretch of a long value differs from the same of any other.
        if style == 1 {
            (0..)
                .zip(value.iter_mut().skip(1))
                .for_each(|(at, it)| *it = ((serial + 1) * (at + 7) / 3) as u8);
        }
        value.extend(digits.bytes().filter(|_| style != 0));
        Bytes(value.into())
    };
    let mut roll = rng.u32(..load.weights.iter().sum::<u32>());
    let kind =
        load.weights.iter().position(|&it| roll.checked_sub(it).map(|it| roll = it).is_none());
    let if_unchanged = |write: Request| Request::IfUnchanged(version, write.into());
    let request = match kind {
        Some(0) if serial.is_multiple_of(4) => {
            let most = [load.longest_value, 3 * world.plan.shape.segment_bytes as usize]
                [usize::from(rng.bool())];
            Request::GetRange(rng.usize(..=most / 2)..rng.usize(..=most))
        }
        Some(0) => Request::Get,
        Some(1) if serial.is_multiple_of(2) => Request::Touch,
        Some(1) => Request::Contains,
        Some(2) => Request::Put(value()),
        Some(3) if serial.is_multiple_of(3) => Request::PutOrTouch(value()),
        Some(3) => Request::PutIfAbsent(value()),
        Some(4) if serial.is_multiple_of(3) => if_unchanged(Request::Put(value())),
        Some(6) if serial.is_multiple_of(3) => if_unchanged(Request::Delete),
        Some(8) if serial.is_multiple_of(3) => if_unchanged(Request::Expire),
        Some(4) => Request::CompareAndSwap(version, value()),
        Some(5) => Request::Delete,
        Some(6) => Request::DeleteVersion(version),
        Some(7) if style >= 20 => Request::IncrementWithin(rng.i64(-9..=9)),
        Some(7) => Request::Increment(if style == 0 { i64::MAX } else { rng.i64(-9..=9) }),
        Some(8) => Request::Expire,
        _ => Request::Metadata,
    };
    if !matches!(kind, Some(2..=4 | 7 | 8)) || !load.expiring.hit(&mut rng) {
        return request;
    }
    let ttl =
        if rng.u32(..4) == 0 { AGES } else { spread(&mut rng, MICROSECOND, 2 * world.plan.lease) };
    Request::Until(ttl, request.into())
}
