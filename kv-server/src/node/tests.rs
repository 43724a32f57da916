use std::time::Duration;

use fabric::{FenceEvent, Region};
use layouts::{
    ClientId, Epoch, Expiries, Geometry, Moment, SegmentId, Shape,
    control::{
        Access, Contents, DeadBytes, Fate, Grant, Job, Keep, SegmentRequest, ToClient, ToNode,
    },
    index::KeyHash,
};

use super::{
    Action, Node,
    state::{Policy, Urgency, Yield},
};

const LEASE: Duration = Duration::from_secs(2);
const SEGMENT: u32 = 64 << 10;

struct Bench {
    node: Node,
    region: Region,
}

impl Bench {
    fn new() -> Self {
        Self::with_shape(Shape::new(4 << 20, 1))
    }

    fn evicting() -> Self {
        Self::with_shape(Shape { evicts: true, ..Shape::new(4 << 20, 1) })
    }

    fn with_shape(shape: Shape) -> Self {
        let geometry = Geometry::new(shape).unwrap();
        let region = Region::private(4 << 20).unwrap();
        layouts::region::format(&geometry)
            .iter()
            .for_each(|(at, it)| region.write(*at, it).unwrap());
        Self { node: Node::open(&region, geometry, LEASE, 1, Vec::new()).unwrap(), region }
    }

    /// What the node does next, pings and ticks apart.
    fn tell(
        &mut self,
        client: ClientId,
        messages: impl IntoIterator<Item = ToNode>,
    ) -> Vec<Action> {
        messages.into_iter().for_each(|message| self.node.receive(client, message));
        self.node.step(Duration::from_millis(1));
        let mut actions = self.node.take_actions();
        actions.retain(|action| {
            !matches!(action, Action::Send(_, ToClient::Ping(_) | ToClient::Tick(_)))
        });
        actions
    }

    fn take_segment(&mut self, client: ClientId) -> Option<Grant> {
        match self.tell(client, [request()]).first() {
            Some(Action::Send(_, ToClient::Answer { grant, .. })) => *grant,
            _ => None,
        }
    }

    fn admit(&mut self) -> ClientId {
        self.node.admit(Access::Write, None).0
    }

    /// Has a client fill segments with live records until so many are free, and leave.
    fn fill_until(&mut self, free: usize) {
        let client = self.admit();
        while self.node.segments.free_count() > free {
            let segment = self.take_segment(client).unwrap().extent.segment;
            self.tell(client, [give_back(segment, SEGMENT)]);
        }
        self.tell(client, [ToNode::Goodbye]);
        self.node.fence_progressed(FenceEvent::Fenced { client, pinned: vec![] }, &self.region);
    }

    /// Fills a segment with dead records, and has the client told to clean it.
    fn make_victim(&mut self, client: ClientId) -> SegmentId {
        let segment = self.take_segment(client).unwrap().extent.segment;
        let dead = ToNode::Dead(vec![DeadBytes { segment, generation: Epoch(0), bytes: SEGMENT }]);
        let actions = self.tell(client, [give_back(segment, SEGMENT), dead, request()]);
        assert!(
            matches!(&actions[1], Action::Send(_, ToClient::Job(Job::Clean(it, _))) if it[0].segment == segment)
        );
        segment
    }
}

fn give_back(segment: SegmentId, used: u32) -> ToNode {
    ToNode::Return { segment, used, expiries: Expiries::default() }
}

fn request() -> ToNode {
    ToNode::Request(SegmentRequest {
        number: 1,
        contents: Contents::Records,
        bytes: 32,
        blocking: true,
    })
}

#[test]
fn a_silent_client_is_fenced_after_the_lease_but_not_for_the_nodes_own_stop() {
    let mut bench = Bench::new();
    let (client, _) = bench.node.admit(Access::Write, None);
    bench.node.step(Duration::ZERO);
    let mut sleep = bench.node.step(Duration::from_secs(3600));
    let mut silent = Duration::ZERO;
    while !bench.node.take_actions().contains(&Action::Fence(client)) {
        silent += sleep;
        sleep = bench.node.step(sleep);
    }
    assert!((LEASE * 15 / 16..=LEASE).contains(&silent), "{silent:?}");
}

#[test]
fn a_retired_segment_waits_for_every_client_and_for_a_stalled_batch() {
    let mut bench = Bench::new();
    let ((writer, _), (reader, _)) =
        (bench.node.admit(Access::Write, None), bench.node.admit(Access::Write, None));
    let segment = bench.make_victim(writer);
    bench.tell(writer, [ToNode::Cleaned { segment, moved_bytes: 0, evicted_keys: 0 }]);
    bench.tell(writer, [ToNode::Acknowledge(Epoch(1))]);
    bench.node.dismiss(reader);
    assert_eq!(bench.tell(writer, []), [Action::Fence(reader)]);
    assert_eq!(bench.node.stats().retired_segments, 1);

    let fenced = FenceEvent::Fenced { client: reader, pinned: vec![segment] };
    bench.node.fence_progressed(fenced, &bench.region);
    bench.tell(writer, []);
    assert_eq!(bench.node.stats().retired_segments, 1);

    bench.node.fence_progressed(FenceEvent::Released { client: reader }, &bench.region);
    bench.tell(writer, []);
    let stats = bench.node.stats();
    assert_eq!((stats.retired_segments, stats.lost_segments), (0, 0));
}

#[test]
fn the_store_is_full_only_after_a_recall_and_keeps_its_reserve() {
    let mut bench = Bench::new();
    let (client, _) = bench.node.admit(Access::Write, None);
    while let Some(Grant { extent, .. }) = bench.take_segment(client) {
        bench.tell(client, [give_back(extent.segment, SEGMENT)]);
    }
    assert_eq!(bench.tell(client, []), []);
    let refusal = Action::Send(client, ToClient::Answer { request: 1, grant: None });
    assert_eq!(bench.tell(client, [ToNode::Recalled]), [refusal]);
    assert_eq!(bench.node.stats().free_segments, 4);
}

#[test]
fn a_crowded_writer_gets_the_segment_that_has_been_held_longest() {
    let mut bench = Bench::new();
    let mut held = Vec::new();
    while bench.node.segments.free_count() > bench.node.policy.plenty() {
        let client = bench.admit();
        held.push((client, bench.take_segment(client).unwrap().extent.segment));
    }
    for (holder, segment) in held.into_iter().take(3) {
        let newcomer = bench.admit();
        assert_eq!(bench.tell(newcomer, [request()]), [Action::Send(holder, ToClient::Recall)]);
        let actions = bench.tell(holder, [give_back(segment, 32), ToNode::Recalled]);
        let [Action::Send(to, ToClient::Answer { grant: Some(grant), .. })] = actions[..] else {
            panic!("{actions:?}")
        };
        assert_eq!((to, grant.extent.segment, grant.extent.used), (newcomer, segment, 32));
    }
}

#[test]
fn a_full_cache_evicts_nothing_for_clients_that_write_next_to_nothing() {
    let mut bench = Bench::evicting();
    bench.fill_until(bench.node.policy.reserve + 2);
    let (first, second, third) = (bench.admit(), bench.admit(), bench.admit());
    (0..300).for_each(|_| assert_eq!(bench.tell(first, []), []));
    let segment = bench.take_segment(first).unwrap().extent.segment;
    assert_eq!(bench.tell(second, [request()]).len(), 1);
    let recall = |client| Action::Send(client, ToClient::Recall);
    assert_eq!(bench.tell(third, [request()]), [recall(first), recall(second)]);
    let actions = bench.tell(first, [give_back(segment, 32), ToNode::Recalled]);
    assert!(matches!(actions[..], [Action::Send(to, ToClient::Answer { .. })] if to == third));
}

#[test]
fn a_writer_waits_behind_a_large_value_and_not_for_long_if_that_cannot_fit() {
    let mut bench = Bench::new();
    bench.fill_until(10);
    let (large, small) = (bench.admit(), bench.admit());
    bench.tell(large, [ToNode::RequestWhole { number: 1, segments: 8, hash: KeyHash(1) }]);
    assert_eq!(bench.tell(small, [request(), ToNode::Recalled]), []);
    let refusal = Action::Send(large, ToClient::WholeAnswer { request: 1, grant: None });
    assert_eq!(bench.tell(large, [ToNode::Recalled]), [refusal]);
    let actions = bench.tell(small, []);
    assert!(matches!(actions[..], [Action::Send(_, ToClient::Answer { grant: Some(_), .. })]));
}

#[test]
fn the_room_kept_free_follows_the_rate_of_writing_up_to_a_share_of_the_store() {
    let geometry = Geometry::new(Shape { evicts: true, ..Shape::new(65 << 30, 1) }).unwrap();
    let (mut policy, mut now) = (Policy::new(&geometry, LEASE), Duration::ZERO);
    let mut kept_at = |gigabytes_a_second: u64| {
        for _ in 0..300 {
            now += Duration::from_millis(1);
            policy.pace.add(gigabytes_a_second * 1_000_000);
            policy.follow_pace(now);
        }
        (policy.least_spare.unwrap(), policy.headroom)
    };
    let all = geometry.segments() as usize;
    assert_eq!(kept_at(0), (all / 512, 128));
    // A tenth of a second of that is 286 segments.
    assert_eq!(kept_at(12), (286, 572));
    assert_eq!(kept_at(100), (all / 32, all / 20));
    assert_eq!(kept_at(0), (all / 512, 128));
}

#[test]
fn a_client_that_breaks_the_protocol_is_fenced() {
    let lies = [
        give_back(SegmentId(u32::MAX), 0),
        give_back(SegmentId(61), SEGMENT + 16),
        ToNode::Cleaned { segment: SegmentId(0), moved_bytes: 0, evicted_keys: 0 },
        ToNode::Census { live: Vec::new(), next: None },
        ToNode::RequestWhole { number: 2, segments: u32::MAX, hash: KeyHash(1) },
        ToNode::RequestWhole { number: 2, segments: 0, hash: KeyHash(1) },
        ToNode::Request(SegmentRequest {
            number: 2,
            contents: Contents::Pages,
            bytes: u32::MAX,
            blocking: true,
        }),
    ];
    for lie in lies {
        let mut bench = Bench::new();
        let (client, _) = bench.node.admit(Access::Write, None);
        assert_eq!(bench.take_segment(client).unwrap().extent.segment, SegmentId(61));
        assert_eq!(bench.tell(client, [lie]), [Action::Fence(client)]);
    }
}

#[test]
fn keys_that_are_read_are_evicted_only_when_two_rounds_have_found_all_in_use() {
    let mut policy = Bench::evicting().node.policy;
    let keep = |policy: &Policy, urgency| policy.next_eviction(urgency).map(|it| it.keep);
    let mut spared = 0;
    while keep(&policy, Urgency::WriterWaits) == Some(Keep::Read) {
        policy.note_yield(Yield::Spared, Keep::Read);
        spared += 1;
    }
    assert_eq!(spared, 2 * Bench::evicting().node.geometry.segments());
    assert_eq!(keep(&policy, Urgency::WriterWaits), Some(Keep::Nothing));
    assert_eq!(keep(&policy, Urgency::Background), None);
    policy.note_yield(Yield::Fair, Keep::Nothing);
    assert_eq!(keep(&policy, Urgency::WriterWaits), Some(Keep::Read));
}

#[test]
fn a_large_value_is_looked_up_at_the_earlier_of_two_expiries_that_crossed() {
    let mut bench = Bench::new();
    let (client, _) = bench.node.admit(Access::Write, None);
    bench.tell(client, [ToNode::RequestWhole { number: 1, segments: 2, hash: KeyHash(1) }]);
    let report = |expiry| ToNode::Large(1.into(), Fate::Live(expiry));
    assert_eq!(bench.tell(client, [report(Moment(5)), report(Moment::NEVER)]), []);
    bench.node.set_time(Moment(5));
    let lookup = ToClient::Job(Job::Verify(vec![(KeyHash(1), 1.into())], Keep::All));
    assert_eq!(bench.tell(client, []), [Action::Send(client, lookup)]);
}

#[test]
fn a_value_that_cannot_fit_beside_the_index_is_refused_before_anything_is_evicted() {
    let mut bench = Bench::evicting();
    let (client, _) = bench.node.admit(Access::Write, None);
    for _ in 0..20 {
        let request =
            SegmentRequest { number: 1, contents: Contents::Pages, bytes: SEGMENT, blocking: true };
        let actions = bench.tell(client, [ToNode::Request(request)]);
        let [Action::Send(_, ToClient::Answer { grant: Some(grant), .. })] = actions[..] else {
            panic!("{actions:?}")
        };
        bench.tell(client, [give_back(grant.extent.segment, SEGMENT)]);
    }
    let segments = bench.node.geometry.most_whole_segments();
    let actions =
        bench.tell(client, [ToNode::RequestWhole { number: 2, segments, hash: KeyHash(1) }]);
    assert_eq!(actions, [Action::Send(client, ToClient::WholeAnswer { request: 2, grant: None })]);
}

#[test]
fn a_reader_that_asks_for_memory_is_fenced_and_a_writer_that_asks_for_too_much_is_refused() {
    let mut bench = Bench::new();
    let ((reader, _), (writer, _)) =
        (bench.node.admit(Access::Read, None), bench.node.admit(Access::Write, None));
    assert_eq!(bench.tell(reader, [request()]), [Action::Fence(reader)]);
    let refusal = Action::Send(writer, ToClient::Answer { request: 1, grant: None });
    let actions = bench.tell(writer, std::iter::repeat_n(request(), 2050));
    assert_eq!(actions.iter().filter(|&it| *it == refusal).count(), 2);
}

#[test]
fn a_map_is_entered_when_all_have_left_the_last_and_each_change_has_its_whole_grace() {
    let mut bench = Bench::new();
    bench.node.learn_map(1);
    let [writer, reader] = [Access::Write, Access::Read].map(|it| bench.node.admit(it, Some(1)).0);
    let to_both = |it: ToClient| [writer, reader].map(|client| Action::Send(client, it.clone()));
    assert_eq!(bench.tell(reader, [ToNode::EnterMap(2)]), []);
    assert_eq!(bench.tell(writer, [ToNode::EnterMap(2)]), to_both(ToClient::Outdated));
    assert_eq!(bench.tell(writer, [ToNode::LeftMap]), []);
    assert_eq!(bench.tell(reader, [ToNode::LeftMap]), to_both(ToClient::EnteredMap(2)));

    (0..200).for_each(|_| assert_eq!(bench.tell(writer, []), []));
    // The news ends a long sleep, which is no part of the grace.
    bench.node.learn_map(3);
    bench.node.step(LEASE);
    assert_eq!(bench.tell(writer, [ToNode::EnterMap(3)]), to_both(ToClient::Outdated));
    let waited =
        (1..1000).find(|_| bench.tell(writer, [ToNode::LeftMap]) == [Action::Fence(reader)]);
    assert_eq!(waited, Some(LEASE.as_millis() / 8 - 1));
    assert_eq!(bench.tell(writer, []), []);
    let fenced = FenceEvent::Fenced { client: reader, pinned: Vec::new() };
    bench.node.fence_progressed(fenced, &bench.region);
    assert_eq!(bench.tell(writer, []), [Action::Send(writer, ToClient::EnteredMap(3))]);

    let (stranger, _) = bench.node.admit(Access::Write, None);
    assert_eq!(bench.tell(stranger, [ToNode::EnterMap(4)]), [Action::Fence(stranger)]);
}
