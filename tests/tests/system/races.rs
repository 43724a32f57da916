//! Processes that race on few keys.

use anyhow::Result;
use farkv_tests::{
    harness::Node,
    workers::{COUNTERS, judge_race},
};
use kv_client::Transport;

use crate::{MIB, scaled};

over!([shm, tcp, rdma]: eight_processes_lose_no_increment_and_elect_one_winner_a_key);

/// Two of them use `tcp`, whose atomics must exclude those of the other transport too.
fn eight_processes_lose_no_increment_and_elect_one_winner_a_key(
    transport: Transport,
) -> Result<()> {
    let Node { target, .. } = &Node::start(transport, 16 * MIB)?;
    let each = scaled(transport, 1000, 100);
    let start = |name: usize| {
        let target = target.over(if name < 2 { Transport::Tcp } else { transport });
        target.worker(&["race", &name.to_string(), &(each * COUNTERS).to_string()])
    };
    let mut racers = (0..8).map(start).collect::<Result<Vec<_>>>()?;
    judge_race(&target.client()?, &mut racers, each)?;
    target.check()
}
