//! What a seed chooses for a cluster.

use fastrand::Rng;
use layouts::{Shape, control::Access};
use membership::Settings;

use super::chaos::EVENTS;
use crate::{
    executor::{MICROSECOND, Time},
    plan::{self, ClientPlan, Faults, Odds, Plan, pick, spread},
};

#[derive(Clone, Copy, Debug)]
pub struct ClusterPlan {
    pub nodes: usize,
    pub replicas: u8,
    pub partitions: usize,
    /// The fewest that a node has.
    pub segments: u32,
    /// Whether the nodes may be too small for the keys.
    pub is_tight: bool,
    /// A node speaks only wire 1.
    pub old: Odds,
    pub settings: Settings,
    /// How long after its last call a client stops following the map.
    pub idle_after: Time,
    /// The most by which two nodes' clocks differ.
    pub skew: Time,
    /// The longest time between two events, and the weight of each kind.
    pub calm: Time,
    pub events: [u32; EVENTS],
}

impl Plan {
    /// Leases are short beside a call, so that a run lives through several maps.
    pub fn for_cluster(rng: &mut Rng) -> Self {
        let (lease, evicts, is_tight) =
            (pick(rng, &[300, 600]) * MICROSECOND, rng.u32(..4) == 0, rng.u32(..5) == 0);
        let (buckets, bucket_slots) = pick(rng, &[(2, 2), (3, 2), (3, 4), (7, 4)]);
        let shape = Shape {
            region_bytes: 0,
            seed: 0,
            segment_bytes: 512,
            lanes: 1,
            buckets,
            bucket_slots,
            fingerprint_bits: pick(rng, &[2, 12, 12]),
            depth_cap: 9,
            evicts,
            format: Default::default(),
        };
        let mut load = plan::load(rng, &shape);
        load.keys = if is_tight { rng.usize(24..=48) } else { spread(rng, 1, 16) as usize };
        (load.window, load.hot_keys) = (load.keys, load.hot_keys.min(load.keys));
        (load.calls, load.longest_batch) =
            (spread(rng, 100, 300) as u32, load.longest_batch.min(6));
        (load.longest_key, load.longest_value) =
            (4, if is_tight { 440 } else { load.longest_value.min(40) });
        load.weights[2] += if is_tight { 24 } else { 0 };
        load.large = load.large.min(Odds::one_in(8));
        let segments = if is_tight {
            12
        } else if load.large == Odds::default() {
            28
        } else {
            96
        };

        let old = pick(rng, &[Odds::default(), Odds::default(), Odds::one_in(3)]);
        let client = |_| ClientPlan {
            access: Access::Write,
            lanes: pick(rng, &[1, 1, 2]),
            is_mapped: false,
            as_card: false,
            only_tcp: false,
            is_old: old.hit(rng),
            cache_bytes: pick(rng, &[0, 2048, 2048, 16_384]),
            timeout: pick(rng, &[lease / 2, 2 * lease, 6 * lease, 6 * lease]),
            lifetime: (rng.u32(..8) == 0).then(|| spread(rng, 1, 20) as u32),
            think: pick(rng, &[1, 10, 40, 100]) * MICROSECOND,
        };
        let mut clients: Vec<_> = (0..4).map(client).collect();
        clients.truncate(rng.usize(2..=4));
        if !evicts && load.expiring == Odds::default() && clients.len() > 2 && rng.u32(..3) == 0 {
            clients[2].access = Access::Read;
        }
        let faults = Faults { damage: false, ..plan::faults(rng, lease) };
        let replicas = pick(rng, &[1, 2, 2, 2, 3, 3]);
        let cluster = ClusterPlan {
            nodes: usize::from(replicas) + rng.usize(..=2),
            replicas,
            partitions: pick(rng, &[1, 2, 4, 8]),
            segments,
            is_tight,
            old,
            settings: Settings { serves_without_etcd: evicts && rng.bool(), ..Settings::default() },
            idle_after: pick(rng, &[lease / 8, 16 * lease]),
            skew: pick(rng, &[0, lease / 10, lease]),
            calm: pick(rng, &[1, 3, 8]) * lease,
            events: [(); EVENTS].map(|()| pick(rng, &[0, 0, 1, 3])),
        };
        Self {
            shape,
            flushes: false,
            lease,
            cleaner_timeout: 15 * lease,
            clients,
            load,
            faults,
            card: None,
            cluster: Some(cluster),
        }
    }
}
