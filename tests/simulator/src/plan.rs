//! What a seed chooses before a run starts: the store, the clients, the workload and the faults.
//!
//! Each run leaves most faults and some kinds of call out, and makes the rest common. That reaches
//! corners which an even mix of everything almost never does.

use fastrand::Rng;
use layouts::{Geometry, SegmentId, Shape, control::Access, record, region::Entry};

use crate::{
    card::CardPlan,
    cluster::ClusterPlan,
    executor::{MICROSECOND, Time},
};

pub const MOST_CLIENTS: usize = 5;
pub const MOST_LANES: usize = 3;

#[derive(Clone, Debug)]
pub struct Plan {
    pub shape: Shape,
    /// Whether the region is persistent memory, and the node can lose its power.
    pub flushes: bool,
    pub lease: Time,
    /// The bound on each wait of a cleaner while faults strike.
    pub cleaner_timeout: Time,
    pub clients: Vec<ClientPlan>,
    pub load: Load,
    pub faults: Faults,
    /// How the node's card fails, if it does.
    pub card: Option<CardPlan>,
    pub cluster: Option<ClusterPlan>,
}

#[derive(Clone, Copy, Debug)]
pub struct ClientPlan {
    pub access: Access,
    pub lanes: usize,
    /// Whether its lanes are `shm` lanes, and not queue pairs.
    pub is_mapped: bool,
    /// Whether it drives an `shm` lane as it would a card's: by batches alone, with the cache.
    pub as_card: bool,
    /// Where the card fails: whether it keeps to `tcp` even while the card works.
    pub only_tcp: bool,
    /// Whether it speaks wire 1, as release 0.1 does. It is never suspended. In a cluster it works on
    /// until it is fenced or has read the next map, and then makes new sessions.
    pub is_old: bool,
    pub cache_bytes: usize,
    pub timeout: Time,
    /// After this many batches on a lane it closes, and another takes its place.
    pub lifetime: Option<u32>,
    /// The longest pause between two batches.
    pub think: Time,
}

#[derive(Clone, Debug)]
pub struct Load {
    pub calls: u32,
    pub keys: usize,
    /// How many keys are in use at once. This window moves across all of them during the run.
    pub window: usize,
    pub hot_keys: usize,
    pub hot: Odds,
    pub longest_key: usize,
    pub longest_value: usize,
    pub longest_batch: usize,
    /// For each kind of call.
    pub weights: [u32; 10],
    /// A write has a time to live.
    pub expiring: Odds,
    /// A value is longer than a segment.
    pub large: Odds,
    pub scan: Odds,
    /// The calls of a batch are made by async tasks, one each.
    pub as_tasks: Odds,
}

/// The odds of a stall are for each place where a batch can pause; the others say their own.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// A batch is carried out word by word, in any order that a lane allows.
    pub scatter: Odds,
    pub stall_before_batch: Odds,
    pub stall_before_cas: Odds,
    pub stall_within_batch: Odds,
    pub stall_after_batch: Odds,
    /// Before and after a user's batch with a CAS in a segment that is being cleaned.
    pub stall_before_victim: Odds,
    pub stall_after_victim: Odds,
    pub stall_message: Odds,
    pub stall_fence: Odds,
    /// The shortest and the longest stall.
    pub stalls: (Time, Time),
    /// At each pause of a batch, its process is killed.
    pub crash: Odds,
    /// ... or stopped.
    pub stop: Odds,
    /// ... or its queue pair fails.
    pub breakage: Odds,
    /// ... or the node alone sees its control connection end.
    pub reset: Odds,
    /// ... or the node is stopped.
    pub node_stop: Odds,
    /// ... or killed, as it also may be at each write of its segment table.
    pub node_crash: Odds,
    /// One record is damaged before the clients start.
    pub damage: bool,
}

/// A probability, in 65,536ths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Odds(u32);

impl Odds {
    pub fn one_in(number: u64) -> Self {
        Self((65_536 / number) as u32)
    }

    pub fn hit(self, rng: &mut Rng) -> bool {
        self.0 != 0 && u32::from(rng.u16(..)) < self.0
    }

    /// Zero, or in `percent` of the runs between one in `common` and one in `rare`.
    fn in_some_runs(rng: &mut Rng, percent: u32, common: u64, rare: u64) -> Self {
        match rng.u32(..100) < percent {
            true => Self::one_in(spread(rng, common, rare)),
            false => Self::default(),
        }
    }
}

/// A number in `low..=high` whose order of magnitude is even. `low` is not zero.
pub fn spread(rng: &mut Rng, low: u64, high: u64) -> u64 {
    let floor = low << rng.u32(..=(high / low).ilog2());
    rng.u64(floor..=high.min(2 * floor - 1))
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.u32(..choices.len() as u32) as usize]
}

impl Plan {
    pub fn new(rng: &mut Rng) -> Self {
        // Harm from a stale address needs its page to be replaced, cleaned and reused, all soon.
        let churns = rng.u32(..5) == 0;
        let shape = shape(rng, churns);
        let lease = pick(rng, &[2000, 2000, 5000, 20_000]) * MICROSECOND;
        let (mapped, lanes) = (pick(rng, &[0, 0, 50, 100]), pick(rng, &[1, 1, 2, MOST_LANES]));
        let clients = (0..rng.usize(2..=MOST_CLIENTS)).map(|_| ClientPlan {
            access: Access::Write,
            lanes: rng.usize(1..=lanes),
            is_mapped: rng.u32(..100) < mapped,
            only_tcp: false,
            is_old: false,
            as_card: rng.u32(..3) == 0,
            cache_bytes: pick(rng, &[0, 256, 1024, 8192, 8192, 8192]),
            timeout: pick(rng, &[lease / 20, lease / 4, 3 * lease, 3 * lease]),
            lifetime: (rng.u32(..5) == 0).then(|| spread(rng, 1, 20) as u32),
            think: pick(rng, &[1, 1, 10, 100]) * MICROSECOND,
        });
        let clients = clients.collect();
        let mut plan = Self {
            shape,
            flushes: false,
            lease,
            cleaner_timeout: pick(rng, &[lease / 8, 15 * lease, 15 * lease]),
            clients,
            load: load(rng, &shape),
            faults: faults(rng, lease),
            card: None,
            cluster: None,
        };
        plan.faults.damage &= !shape.evicts;
        if churns {
            plan.churn_pages(rng);
        }
        // A reader cannot end a key that has expired, so it may see that sooner than others do.
        if plan.load.expiring == Odds::default() && plan.clients.len() > 2 && rng.u32(..4) == 0 {
            plan.clients[2].access = Access::Read;
        }
        plan.flushes = plan.faults.node_crash != Odds::default() && rng.bool();
        // A fork leaves the dice of the other seeds as they are.
        let rng = &mut rng.clone().fork();
        if !churns && rng.u32(..5) == 0 {
            plan.card = Some(CardPlan::new(rng));
            // A node that serves `rdma` serves no `shm` (I6).
            plan.clients
                .iter_mut()
                .for_each(|it| (it.is_mapped, it.only_tcp) = (false, rng.bool()));
        }
        let old = pick(rng, &[0, 0, 30, 100]);
        plan.clients.iter_mut().for_each(|it| it.is_old = rng.u32(..100) < old);
        plan
    }

    /// Keys come and go, so that pages do, during stalls that are long but within the lease.
    fn churn_pages(&mut self, rng: &mut Rng) {
        let (load, keys) = (&mut self.load, rng.usize(20..=32));
        (load.keys, load.window) = (keys, keys);
        (load.calls, load.longest_key, load.longest_value) = (600, 4, 7);
        (load.hot, load.longest_batch) = (Odds::default(), load.longest_batch.min(3));
        load.weights = [1, 0, 4, 1, 1, rng.u32(2..=6), 0, 0, 0, 0];
        (load.expiring, load.large) = Default::default();
        self.lease = 20_000 * MICROSECOND;
        let times_out = rng.bool();
        for client in &mut self.clients {
            (client.cache_bytes, client.is_mapped, client.think) = (8192, false, MICROSECOND);
            client.timeout = if times_out { 200 * MICROSECOND } else { self.lease };
        }
        let (odds, faults) = (Odds::one_in(rng.u64(8..=20)), &mut self.faults);
        *faults = Faults { scatter: faults.scatter, damage: faults.damage, ..Faults::default() };
        if times_out {
            (faults.stall_before_cas, faults.stall_before_victim) = (odds, Odds::one_in(1));
            faults.stalls = (400 * MICROSECOND, 1500 * MICROSECOND);
        } else {
            (faults.stall_after_batch, faults.stall_after_victim) = (odds, Odds::one_in(1));
            faults.stalls = (30 * MICROSECOND, 300 * MICROSECOND);
        }
    }
}

fn shape(rng: &mut Rng, is_smallest: bool) -> Shape {
    let pages = [(2, 2), (3, 2), (2, 2), (3, 2), (2, 4), (3, 4), (7, 2), (3, 16)];
    let (buckets, bucket_slots): (u8, u8) = pick(rng, &pages[..if is_smallest { 2 } else { 8 }]);
    let page_bytes = (u32::from(buckets) + 1) * u32::from(bucket_slots) * 8;
    let least_bytes = if is_smallest { 128 } else { 128 << rng.u32(..4) };
    let segment_bytes = (2 * page_bytes).next_power_of_two().max(least_bytes);
    let segments = pick(rng, &[12, 13, 16, 20, 24, 32, 48][..if is_smallest { 3 } else { 7 }]);
    // The index must be able to name enough records to fill the store.
    let pages = u32::div_ceil(2 * segments, u32::from(buckets * bucket_slots));
    let shape = Shape {
        region_bytes: 0,
        seed: rng.u64(..),
        segment_bytes,
        lanes: 64,
        buckets,
        bucket_slots,
        fingerprint_bits: pick(rng, &[1, 1, 2, 2, 12]),
        depth_cap: pages.next_power_of_two().ilog2() as u8 + pick(rng, &[0, 0, 2, 5]),
        evicts: !is_smallest && rng.u32(..5) == 0,
        format: Default::default(),
    };
    with_segments(shape, segments)
}

/// A shape with a region that has just so many segments.
pub fn with_segments(mut shape: Shape, segments: u32) -> Shape {
    shape.region_bytes = 1 << 20;
    // The reference bytes shrink with the region, and the log then starts sooner.
    for _ in 0..3 {
        let roomy = Geometry::new(shape).expect("a plan's shape is possible");
        shape.region_bytes =
            roomy.segment_start(SegmentId(segments)).0 + u64::from(segments) * Entry::BYTES as u64;
    }
    shape
}

pub fn load(rng: &mut Rng, shape: &Shape) -> Load {
    let keys = spread(rng, 2, 160) as usize;
    let room = shape.segment_bytes as usize - record::HEADER_BYTES - 8;
    let longest_key = pick(rng, &[4, 4, 4, 24, 120]).min(room - 52);
    let mut weights = [4, 1, 6, 2, 2, 3, 1, 2, 2, 1].map(|usual| usual * pick(rng, &[0, 1, 1, 4]));
    weights[2] = weights[2].max(2);
    let expiring = Odds::in_some_runs(rng, 35, 1, 8);
    weights[8] *= u32::from(expiring != Odds::default());
    let mut load = Load {
        calls: spread(rng, 150, 900) as u32,
        keys,
        window: pick(rng, &[keys, keys, keys.min(12), keys.min(4)]),
        hot_keys: rng.usize(1..=keys.min(3)),
        hot: Odds::in_some_runs(rng, 60, 1, 4),
        longest_key,
        longest_value: pick(rng, &[8, 8, 40, 40, room / 3, room]).min(room - longest_key),
        longest_batch: pick(rng, &[1, 1, 1, 3, 3, 8, kv_client::simulation::WINDOW]),
        weights,
        expiring,
        large: Odds::in_some_runs(rng, 35, 1, 16),
        scan: Odds::in_some_runs(rng, 40, 20, 100),
        as_tasks: Odds::in_some_runs(rng, 30, 1, 3),
    };
    // Increments are merged, put off and read ahead only where many meet on one key.
    if rng.u32(..12) == 0 {
        load.weights[7] = 2 * load.weights.iter().sum::<u32>();
        (load.hot, load.hot_keys, load.longest_batch) = (Odds::one_in(1), 1, rng.usize(1..=4));
    }
    load
}

pub fn faults(rng: &mut Rng, lease: Time) -> Faults {
    Faults {
        scatter: Odds::in_some_runs(rng, 70, 1, 4),
        stall_before_batch: Odds::in_some_runs(rng, 50, 6, 100),
        stall_before_cas: Odds::in_some_runs(rng, 60, 3, 60),
        stall_within_batch: Odds::in_some_runs(rng, 40, 10, 200),
        stall_after_batch: Odds::in_some_runs(rng, 50, 6, 100),
        stall_before_victim: Odds::in_some_runs(rng, 30, 1, 3),
        stall_after_victim: Odds::in_some_runs(rng, 30, 1, 3),
        stall_message: Odds::in_some_runs(rng, 30, 8, 200),
        stall_fence: Odds::in_some_runs(rng, 40, 1, 4),
        stalls: (
            4 * MICROSECOND,
            pick(rng, &[lease / 40, lease / 8, lease / 2, 3 * lease, 3 * lease]),
        ),
        crash: Odds::in_some_runs(rng, 30, 100, 3000),
        stop: Odds::in_some_runs(rng, 30, 100, 3000),
        breakage: Odds::in_some_runs(rng, 25, 100, 3000),
        reset: Odds::in_some_runs(rng, 30, 60, 2000),
        node_stop: Odds::in_some_runs(rng, 15, 300, 5000),
        node_crash: Odds::in_some_runs(rng, 30, 200, 5000),
        damage: rng.u32(..10) == 0,
    }
}
