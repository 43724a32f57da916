//! The death of the node or of its host, and the node that follows.

use std::{rc::Rc, time::Duration};

use fabric::hooks::reached;
use kv_server::node::Node;
use layouts::ClientId;

use crate::{
    executor::{MICROSECOND, Time},
    host::{self, await_release, revoke},
    link::Downward,
    world::World,
};

/// Its sockets and queue pairs end with it. The mappings of `shm` clients end only with the host.
pub fn crash(world: &Rc<World>) {
    kill(world);
    revive(world, world.plan.lease);
}

pub fn kill(world: &Rc<World>) {
    let (host, executor) = (&world.host, &world.executor);
    world.trace(format_args!("node: crashes"));
    executor.kill(host.process.replace(executor.new_process()));
    for link in host.forget_links() {
        link.is_void.set(true);
        link.is_fenced.set(true);
        link.is_over.set(true);
        link.send_down(Downward::Closed, world);
    }
    world.card.fence(None, world);
    if world.region.flushes() && world.rng().u32(..4) != 0 {
        reached("the power was cut");
        host.neighbours.take().into_iter().for_each(|process| executor.kill(process));
        executor.notify(&world.changed);
        world.durable.cut(&world.region, &mut world.rng());
    }
}

/// Starts another node on the same region, within some time.
pub fn revive(world: &Rc<World>, longest: Time) {
    let (downtime, own) = (world.outage(MICROSECOND, longest), world.clone());
    world.executor.spawn(world.host.process.get(), async move {
        own.executor.sleep(downtime).await;
        start(own).await;
    });
}

pub async fn start(world: Rc<World>) {
    let (stalled, pinned) = revoke(world.host.all_hazard_pointers(&world));
    if !pinned.is_empty() {
        reached("a new node found a batch under way");
    }
    let lease = Duration::from_nanos(world.plan.lease);
    match Node::open(&world.region, world.geometry, lease, 1, pinned) {
        Ok(node) => world.host.install(node),
        Err(error) => return world.fail(error),
    }
    world.host.running.set(Some(world.host.process.get()));
    world.executor.notify(&world.host.started);
    let release = await_release(world.clone(), ClientId::EARLIER, stalled);
    world.executor.spawn(world.host.process.get(), release);
    host::serve(world).await;
}
