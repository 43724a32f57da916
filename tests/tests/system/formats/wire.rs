//! One of every message of protocol 1, and its bytes. No two fields of one have the same value.

use std::{collections::BTreeMap, fmt::Debug};

use layouts::{
    Address, ClientId, Epoch, Expiries, Moment, SegmentId, Shape, Transport,
    control::*,
    index::KeyHash,
    lane::{LaneRequest, Offers, ShmRequest},
    metrics::{Histogram, Labels, Metrics, Operation, Outcome},
    rdma::{self, Endpoint, Limits, Network, PortAddress},
    tcp::{self, Refusal, WireVerb},
};
use serde::{Serialize, de::DeserializeOwned};

const TICKET: Ticket = Ticket { client: ClientId(300), secret: *b"0123456789abcdef" };
const LIMITS: Limits = Limits { mtu_bytes: 4096, message_bytes: 1 << 30, reads_in_flight: 16 };
const PORT: PortAddress = PortAddress { network: Network::RoceV2, gid: *b"fedcba9876543210" };
const ENDPOINT: Endpoint = Endpoint { address: PORT, queue_pair: 17, first_packet: 1000 };
const SHAPE: Shape = Shape {
    region_bytes: 4 << 20,
    seed: 99,
    segment_bytes: 1 << 16,
    lanes: 512,
    buckets: 63,
    bucket_slots: 16,
    fingerprint_bits: 12,
    depth_cap: 11,
    evicts: true,
    format: layouts::Format::V1,
};

#[derive(Default)]
struct Samples(BTreeMap<String, String>);

impl Samples {
    fn raw(&mut self, name: &str, bytes: &[u8]) {
        let hex = bytes.iter().map(|it| format!("{it:02x}")).collect();
        assert!(self.0.insert(name.to_owned(), hex).is_none(), "{name} is there twice");
    }

    fn frame<T: Serialize + DeserializeOwned + PartialEq + Debug>(
        &mut self,
        name: &str,
        message: T,
    ) {
        let mut bytes = Vec::new();
        encode_frame(&message, &mut bytes);
        self.raw(name, &bytes);
        assert_eq!(take_frame(&mut bytes, MAX_FRAME_BYTES), Ok(Some(message)));
    }
}

fn handshake(samples: &mut Samples) {
    samples.raw("magic", &Greeting::ours()[..8]);
    let pause = Some("wait".into());
    samples.frame("challenge", Challenge { nonce: [7; 16], tls: true, pause, more: Vec::new() });
    let token: kv_client::Token = "a-token-of-some-length".parse().unwrap();
    let proof = Some(token.prove(&[7; 16]));
    samples.frame("hello", Hello { opening: Opening::Session, proof });
    let to = PortAddress { network: Network::Managed, ..PORT };
    let rdma = rdma::Request { from: ENDPOINT, to, limits: LIMITS, traffic_class: 106 };
    for (name, opening) in [
        ("stats", Opening::Stats),
        ("metrics", Opening::Metrics),
        ("successor", Opening::Successor(TICKET)),
        ("member", Opening::Member(Membership { node: 5, map: 6 }, Some(TICKET))),
        ("tcp", Opening::Lane(TICKET, LaneRequest::Tcp)),
        ("rdma", Opening::Lane(TICKET, LaneRequest::Rdma(rdma))),
        ("swaps", Opening::Lane(TICKET, LaneRequest::Swaps)),
        ("shm-region", Opening::Lane(TICKET, LaneRequest::ShmRegion)),
        ("shm-lane", Opening::Lane(TICKET, LaneRequest::ShmLane)),
    ] {
        samples.frame(&format!("hello.{name}"), Hello { opening, proof: None });
    }
    samples.frame("shm.region", ShmRequest::Region(TICKET));
    samples.frame("shm.lane", ShmRequest::Lane(TICKET));
}

fn answers(samples: &mut Samples) {
    samples.frame("answer.refusal", Answer::<()>::Err("no".into()));
    samples.frame("answer.endpoint", Answer::Ok(ENDPOINT));
    samples
        .frame("answer.rendezvous", Answer::Ok(rdma::Rendezvous { port: 7000, secret: [9; 16] }));
    let networks = [Network::InfiniBand { lid: 3, global: true }, Network::RoceV1, Network::RoceV2];
    let rdma = rdma::Offer {
        addresses: networks.map(|network| PortAddress { network, ..PORT }).into(),
        limits: LIMITS,
        traffic_class: 106,
        region: rdma::RemoteRegion {
            base: 1 << 40,
            bytes: 4 << 20,
            piece_bits: 30,
            keys: vec![77],
        },
        has_atomics: true,
    };
    let admission = Admission {
        shape: SHAPE,
        epoch: Epoch(4),
        generations: vec![Epoch(0), Epoch(3)],
        now: Moment(1 << 50),
        lease_micros: 2_000_000,
        flushes: false,
        is_replica: true,
        access: Access::Read,
    };
    let offers = Offers { tcp: true, shm: Some("name".into()), rdma: Some(rdma) };
    samples.frame("answer.welcome", Answer::Ok(Welcome { ticket: TICKET, offers, admission }));

    let fields = "region_bytes segment_bytes segments free_segments open_segments \
        cleaning_segments retired_segments lost_segments used_bytes large_bytes clients \
        fenced_clients cleaned_segments moved_bytes evicted_keys denied_connections cpu_micros";
    let stats = fields.split(' ').zip(1..).collect::<serde_json::Value>();
    samples.frame("answer.stats", Answer::Ok(serde_json::from_value::<NodeStats>(stats).unwrap()));
}

fn metrics() -> Metrics {
    let mut metrics = Metrics::default();
    (metrics.reconnections, metrics.fallbacks, metrics.returns) = (1, 2, 3);
    let series =
        metrics.series.entry(Labels::new(Operation::Put, Transport::Tcp, Outcome::Ok)).or_default();
    series.calls = 4;
    [series.total, series.on_wire, series.in_client] =
        [5, 6, 7].map(|it| Histogram::new([it; Histogram::BUCKETS], 10 * it));
    metrics
}

fn session(samples: &mut Samples) {
    use {Contents::*, Operation::*, Outcome::*};
    let operations =
        [Get, Contains, Metadata, Put, PutIfAbsent, CompareAndSwap, Delete, Increment, Expire];
    samples.frame("operations", operations);
    samples.frame("outcomes", [Ok, Miss, Rejected, Failed, InDoubt]);
    samples.frame("transports", [Transport::Rdma, Transport::Shm, Transport::Tcp]);
    samples.frame("contents", [Records, Pages, MovedRecords, MovedPages]);

    let (segment, version, hash) = (SegmentId(200), 1234.into(), KeyHash(1 << 60));
    let extent = Extent { segment, contents: Pages, used: 8192 };
    for (name, message) in [
        ("pong", ToNode::Pong),
        ("acknowledge", ToNode::Acknowledge(Epoch(4))),
        (
            "want",
            ToNode::Request(SegmentRequest {
                number: 5,
                contents: MovedRecords,
                bytes: 64,
                blocking: true,
            }),
        ),
        ("want-whole", ToNode::RequestWhole { number: 5, segments: 3, hash }),
        ("large-live", ToNode::Large(version, Fate::Live(Moment(9)))),
        ("large-dead", ToNode::Large(version, Fate::Dead)),
        ("large-unknown", ToNode::Large(version, Fate::Unknown)),
        (
            "return",
            ToNode::Return { segment, used: 4096, expiries: Expiries(vec![(Moment(9), 64)]) },
        ),
        ("dead", ToNode::Dead(vec![DeadBytes { segment, generation: Epoch(4), bytes: 64 }])),
        ("hints-lost", ToNode::HintsLost),
        ("recalled", ToNode::Recalled),
        ("cleaned", ToNode::Cleaned { segment, moved_bytes: 64, evicted_keys: 3 }),
        ("census", ToNode::Census { live: vec![(segment, 64)], next: Some(7) }),
        ("job-ended", ToNode::JobEnded { stuck: true }),
        ("goodbye", ToNode::Goodbye),
        ("report", ToNode::Report(metrics())),
    ] {
        samples.frame(&format!("to-node.{name}"), vec![message]);
    }
    let whole = WholeGrant { version, segments: vec![segment] };
    for (name, message) in [
        ("ping", ToClient::Ping(Moment(1 << 50))),
        ("retired", ToClient::Retired { epoch: Epoch(4), segments: vec![segment], pages: true }),
        (
            "answer",
            ToClient::Answer { request: 5, grant: Some(Grant { extent, first_version: 6 }) },
        ),
        ("whole-answer", ToClient::WholeAnswer { request: 5, grant: Some(whole) }),
        ("recall", ToClient::Recall),
        ("clean", ToClient::Job(Job::Clean(vec![extent], Keep::Read))),
        ("verify", ToClient::Job(Job::Verify(vec![(hash, version)], Keep::Nothing))),
        ("census", ToClient::Job(Job::Census { from: 7, pages: 8 })),
        ("outdated", ToClient::Outdated),
    ] {
        samples.frame(&format!("to-client.{name}"), vec![message]);
    }
}

fn tcp_lane(samples: &mut Samples) {
    samples.raw("tcp.request", &tcp::Request { list_bytes: 16, data_bytes: 32 }.encode());
    let address = Address(4096);
    for (name, verb) in [
        ("read", WireVerb::Read { address, bytes: 128 }),
        ("write", WireVerb::Write { address, bytes: 24 }),
        ("cas", WireVerb::Cas { address, expected: 5, new: 6 }),
        ("touch", WireVerb::Touch { address, byte: 7 }),
    ] {
        let mut list = Vec::new();
        verb.encode(&mut list);
        samples.raw(&format!("tcp.{name}"), &list);
        assert_eq!(WireVerb::take(&mut &list[..]), Some(verb));
    }
    samples.raw("tcp.done", &tcp::Reply::Done(48).encode());
    let refusals = [Refusal::Fenced, Refusal::OutOfRange, Refusal::Malformed, Refusal::ReadOnly];
    samples.raw("tcp.refusals", refusals.map(|it| tcp::Reply::Refused(it).encode()).as_flattened());
}

/// Only a cluster writes a record with an owner, so no region among the fixtures has one.
fn replicas_record(samples: &mut Samples) {
    use layouts::{
        Geometry,
        record::{Header, Size},
    };
    let geometry = Geometry::new(Shape::new(4 << 20, 99)).unwrap();
    let size = Size::of(3, 1 << 17, &geometry);
    let body = vec![5; size.unwrap().body_bytes(3, &geometry)];
    let header = Header::new(3, body.len(), Moment(9), size).owned_by(8.into());
    let mut record = vec![0; header.end().next_multiple_of(8)];
    header.encode(&mut record, b"key", &body, 7.into(), geometry.stamp(Address(1 << 20), Epoch(4)));
    samples.raw("record.owned", &record[..header.covered_end()]);
}

#[test]
fn every_message_of_protocol_1_keeps_its_bytes() {
    let mut samples = Samples::default();
    for add in [handshake, answers, session, tcp_lane, replicas_record] {
        add(&mut samples);
    }
    let golden = include_str!("../../../fixtures/0.1/wire.txt");
    let ours: Vec<_> = samples.0.iter().map(|(name, hex)| format!("{name} {hex}")).collect();
    let changed: Vec<_> =
        ours.iter().filter(|own| golden.lines().all(|it| it != *own)).cloned().collect();
    assert!(changed.is_empty(), "these are not as released:\n{}", changed.join("\n"));
    assert_eq!(ours.len(), golden.lines().count());
}

#[test]
fn every_message_that_protocol_2_adds_keeps_its_bytes() {
    let mut samples = Samples::default();
    let mut challenge = Challenge::default();
    challenge.set_not_ready("why");
    samples.raw("challenge.more", &challenge.more);
    samples.frame("hello.profile", Hello { opening: Opening::Profile, proof: None });
    let profile = Profile { version: "1.2.3".into(), uptime_micros: 300, format: 2 };
    samples.frame("answer.profile", Answer::Ok(profile));
    let request = rdma::Request { from: ENDPOINT, to: PORT, limits: LIMITS, traffic_class: 106 };
    let class = rdma::LinkClass { partition: Some(0x123), service_level: 5 };
    let opening = Opening::Lane(TICKET, LaneRequest::RdmaOfClass(request, class));
    samples.frame("hello.rdma-of-class", Hello { opening, proof: None });
    let region = |base, keys| rdma::RemoteRegion { base, bytes: 4096, piece_bits: 30, keys };
    let offer = rdma::Offer {
        addresses: vec![PORT],
        limits: LIMITS,
        traffic_class: 106,
        region: region(8, vec![77]),
        has_atomics: true,
    };
    let service = rdma::Service { offer, class: Some(class), sink: Some(region(16, vec![78])) };
    for (name, message) in [
        ("card-absent", ToClient::Card(rdma::CardState::Absent)),
        ("card-down", ToClient::Card(rdma::CardState::Down("why".into()))),
        ("card-up", ToClient::Card(rdma::CardState::Up(service.into()))),
        ("entered-map", ToClient::EnteredMap(300)),
        ("suspended", ToClient::Suspended),
        (
            "resumed",
            ToClient::Resumed { epoch: Epoch(300), generations: vec![(SegmentId(7), Epoch(9))] },
        ),
    ] {
        samples.frame(&format!("to-client.{name}"), vec![message]);
    }
    samples.frame("to-node.left-map", vec![ToNode::LeftMap]);
    samples.frame("to-node.enter-map", vec![ToNode::EnterMap(300)]);
    samples.frame("hello.maps", Hello { opening: Opening::Maps, proof: None });
    samples.frame("maps.query", MapQuery { seed: 7, number: 300 });
    let news = MapNews { is_confirmed: true, record: Some(vec![8, 9]), lease_micros: Some(300) };
    samples.frame("maps.news", news);
    samples.frame(
        "to-node.identify",
        vec![ToNode::Identify { process_id: 300, program: "kv".into() }],
    );
    samples.frame("to-node.ask-figures", vec![ToNode::AskFigures(300)]);
    samples.frame("to-node.was-refused", vec![ToNode::WasRefused]);
    samples.frame("to-node.resume", vec![ToNode::Resume { is_set_back: true }]);
    let mut list = Vec::new();
    WireVerb::Mark { address: Address(4096), byte: 7 }.encode(&mut list);
    samples.raw("tcp.mark", &list);
    samples.frame("shape.format-2", Shape { format: layouts::Format::V2, ..SHAPE });
    let golden = [
        ("tcp.mark", "05000000070000000010000000000000"),
        ("shape.format-2", "0f000000808080026380800480043f100c0b03"),
        ("hello.maps", "020000000700"),
        ("maps.query", "0300000007ac02"),
        ("maps.news", "08000000010102080901ac02"),
        ("answer.profile", "0a0000000005312e322e33ac0202"),
        ("challenge.more", "0103776879"),
        ("hello.profile", "020000000600"),
        (
            "hello.rdma-of-class",
            "4700000001ac023031323334353637383961626364656605026665646362613938373635343332313011e807026665646362613938373635343332313080208080808004106a01a3020500",
        ),
        ("to-client.card-absent", "03000000010700"),
        ("to-client.card-down", "0700000001070103776879"),
        (
            "to-client.card-up",
            "3100000001070201026665646362613938373635343332313080208080808004106a0880201e014d010101a30205011080201e014e",
        ),
        ("to-client.entered-map", "040000000108ac02"),
        ("to-client.resumed", "07000000010aac02010709"),
        ("to-client.suspended", "020000000109"),
        ("to-node.identify", "070000000110ac02026b76"),
        ("to-node.ask-figures", "040000000117ac02"),
        ("to-node.resume", "03000000011201"),
        ("to-node.was-refused", "020000000111"),
        ("to-node.enter-map", "04000000010fac02"),
        ("to-node.left-map", "02000000010e"),
    ];
    assert_eq!(samples.0, golden.map(|(name, hex)| (name.into(), hex.into())).into());
}
