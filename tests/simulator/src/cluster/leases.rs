//! How maps and leases get from the nodes to a client, as in `kv_server`'s `followers` and
//! `kv_client`'s `following`. The shipped `Lessor` and `Follower` decide.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use fabric::hooks::{Mistake, planted, reached};
use layouts::control::{MapNews, MapQuery};
use membership::{Asker, Follower, Lessor, Map, Miss, NodeId, Outage, Settings};

use super::{Etcd, Machine, member::Member};
use crate::executor::{MICROSECOND, NEVER, Signal, Time};

fn time(duration: Duration) -> Time {
    duration.as_nanos() as Time
}

/// A node's side.
#[derive(Default)]
pub struct Followers {
    lessor: RefCell<Lessor>,
    changed: Signal,
    /// Whether a query has had to wait since the last reading, and what tells the agent.
    is_wanted: Cell<bool>,
    pub wanted: Signal,
}

impl Followers {
    pub fn confirm(&self, machine: &Machine, map: &Map, settings: Settings, began: Time) {
        self.is_wanted.set(false);
        self.lessor.borrow_mut().confirm(map, settings, Duration::from_nanos(began));
        machine.world.executor.notify(&self.changed);
    }

    pub fn set_outage(&self, machine: &Machine, outage: Option<Outage>) {
        if self.lessor.borrow_mut().set_outage(outage) {
            machine.world.executor.notify(&self.changed);
        }
    }

    /// When the map must be read for a client that waits.
    pub fn next_reading(&self) -> Time {
        if self.is_wanted.get() { time(self.lessor.borrow().next_reading()) } else { NEVER }
    }
}

/// One connection.
#[derive(Default)]
struct Line {
    asker: RefCell<Asker>,
    answer: RefCell<Option<MapNews>>,
    answered: Signal,
}

/// Runs in the node's process, so it stops and dies with that.
async fn serve(machine: Rc<Machine>, line: Rc<Line>, query: MapQuery) {
    let (world, followers) = (&machine.world, &machine.followers);
    let travel =
        || world.executor.sleep(world.travel(5 * MICROSECOND, world.plan.faults.stall_message));
    let now = || Duration::from_nanos(world.now());
    travel().await;
    line.asker.borrow_mut().ask(query, now());
    let news = loop {
        if let Some(news) = followers.lessor.borrow().answer(&mut line.asker.borrow_mut(), now()) {
            break news;
        }
        followers.is_wanted.set(true);
        world.executor.notify(&followers.wanted);
        let deadline = followers.lessor.borrow().deadline(&line.asker.borrow());
        world.executor.wait(&followers.changed, deadline.map_or(NEVER, time)).await;
    };
    travel().await;
    line.answer.replace(Some(news));
    world.executor.notify(&line.answered);
}

/// A client's side.
struct Following {
    member: Rc<Member>,
    follower: Follower,
    lines: BTreeMap<NodeId, Rc<Line>>,
}

/// Keeps a client's map current. One of release 0.1 asks only etcd.
pub async fn follow(member: Rc<Member>) {
    let stage = &member.cluster.stage;
    while member.plan.is_old || member.map().is_none() {
        read_etcd(member.clone()).await;
        stage.executor.sleep(stage.plan.lease / 6).await;
    }
    let follower = Follower::new(stage.rng().u64(..));
    let mut this = Following { member: member.clone(), follower, lines: BTreeMap::new() };
    let mut round_began = stage.now();
    while let Some(map) = member.map() {
        if member.is_idle() && !map.has_loss() {
            reached("an idle client stopped following the map");
            this.lines.clear();
            stage.executor.wait(&member.used, NEVER).await;
        } else if let Some(node) = this.follower.next(&map) {
            let result = this.consult(node.id, &map).await;
            this.follower.note(node.id, result);
            round_began = if result.is_ok() { stage.now() } else { round_began };
        } else {
            stage.executor.spawn(member.process, read_etcd(member.clone()));
            let left = (round_began + time(map.renewal_pause())).saturating_sub(stage.now());
            stage.executor.sleep(left.max(stage.plan.lease / 16)).await;
            round_began = stage.now();
        }
    }
}

async fn read_etcd(member: Rc<Member>) {
    let asked = member.cluster.stage.now();
    if let Some((_, map)) = member.cluster.etcd.ask(member.astray_until(), Etcd::map).await {
        member.adopt(map.clone(), map.lease().map(|it| asked + time(it)));
    }
}

impl Following {
    async fn consult(&mut self, node: NodeId, map: &Arc<Map>) -> Result<(), Miss> {
        let cluster = self.member.cluster.clone();
        let (stage, etcd) = (&cluster.stage, &cluster.etcd);
        let asked = stage.now();
        let news = self.ask(cluster.machine(node), map).await?;
        let asked = if planted(Mistake::LeaseFromAnswer) { stage.now() } else { asked };
        let update = map.update(&news, Duration::from_nanos(asked)).expect("its map is sound");
        let map = update.map.map_or_else(|| map.clone(), Arc::new);
        let mut leased_until = update.leased_until.map(time);
        // Such a cluster promises nothing of a lease that etcd has not confirmed, unless the map is
        // etcd's last and etcd is down for everyone. Other such leases are lost on their way.
        if cluster.plan.settings.serves_without_etcd && !news.is_confirmed {
            leased_until = leased_until
                .filter(|&it| it <= etcd.down_until.get() && map.number == etcd.map().1.number)
                .inspect(|_| reached("a cache went on without etcd"));
        }
        self.member.adopt(map, leased_until);
        news.is_confirmed.then_some(()).ok_or(Miss::ForNow)
    }

    async fn ask(&mut self, machine: Rc<Machine>, map: &Map) -> Result<MapNews, Miss> {
        let (world, host) = (&machine.world, &machine.world.host);
        let is_running = host.running.get() == Some(host.process.get());
        if !is_running || host.is_old.get() || self.member.is_cut_from(machine.id) {
            world.executor.sleep(world.delay(10 * MICROSECOND, Default::default())).await;
            return Err(if host.is_old.get() { Miss::TooOld } else { Miss::ForNow });
        }
        let line = self.lines.remove(&machine.id).unwrap_or_default();
        world.executor.spawn(host.process.get(), serve(machine.clone(), line.clone(), map.query()));
        let due = world.now() + time(map.patience());
        world.executor.wait_for(&line.answered, due, || line.answer.borrow().is_some()).await;
        let news = line.answer.take().ok_or(Miss::ForNow)?;
        self.lines.insert(machine.id, line);
        Ok(news)
    }
}
