//! One of every message of protocol 1. No two fields of one have the same value.

use layouts::{
    Address, Epoch, Expiries, Moment, SegmentId, Shape, Transport,
    control::*,
    index::KeyHash,
    lane::{LaneRequest, Offers, ShmRequest},
    metrics::{Operation, Outcome},
    rdma::{self, Network, PortAddress},
    tcp::{self, Refusal, WireVerb},
};

use super::{ENDPOINT, LIMITS, PORT, SHAPE, Samples, TICKET, metrics, node_stats};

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

    samples.frame("answer.stats", Answer::Ok(node_stats()));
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
    samples.assert_are(include_str!("../../../../fixtures/0.1/wire.txt"));
}
