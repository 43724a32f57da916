//! Processes that race on few keys.

use std::collections::BTreeMap;

use anyhow::Result;
use farkv_tests::{harness::Node, workers::COUNTERS};
use kv_client::Transport;

use crate::{MIB, scaled, value_of};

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
    racers.iter_mut().try_for_each(|racer| racer.tell("go"))?;

    let (mut sums, mut winners) = (vec![Vec::new(); COUNTERS as usize], BTreeMap::new());
    for (name, racer) in racers.iter_mut().enumerate() {
        for (round, sum) in
            serde_json::from_str::<Vec<u64>>(&racer.line()?)?.into_iter().enumerate()
        {
            sums[round % COUNTERS as usize].push(sum);
        }
        for election in serde_json::from_str::<Vec<u64>>(&racer.line()?)? {
            assert_eq!(winners.insert(election, name), None, "election {election} has two winners");
        }
        racer.finish()?;
    }

    let client = target.client()?;
    for (counter, mut sums) in sums.into_iter().enumerate() {
        sums.sort();
        assert!(sums.into_iter().eq(1..=8 * each), "counter {counter} skipped or repeated a sum");
        assert_eq!(client.increment(format!("counter:{counter}"), 0)?, 8 * each as i64);
    }
    assert!(winners.keys().copied().eq(0..=8 * each / 4), "an election has no winner");
    for (election, name) in winners {
        let stored = value_of(&client, format!("election:{election}"))?;
        assert_eq!(stored, Some(name.to_string().into_bytes()));
    }
    target.check()
}
