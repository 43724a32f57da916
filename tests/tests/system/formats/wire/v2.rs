//! One of every message that protocol 2 adds. No two fields of one have the same value.

use layouts::{
    Address, Epoch, Format, Moment, Run, SegmentId, Shape,
    control::*,
    lane::LaneRequest,
    rdma::{self, CardState, LinkClass},
    references::Tick,
    tcp::{self, WireVerb},
};

use super::{ENDPOINT, LIMITS, PORT, SHAPE, Samples, TICKET, metrics, node_stats};

const CLASS: LinkClass = LinkClass { partition: Some(0x123), service_level: 5 };
const SEGMENT: SegmentId = SegmentId(7);

fn runs() -> Vec<Run> {
    vec![Run { first: 200, count: 3 }]
}

fn profile() -> Profile {
    Profile { version: "1.2.3".into(), uptime_micros: 300, format: 2 }
}

fn openings(samples: &mut Samples) {
    let mut challenge = Challenge::default();
    challenge.set_not_ready("why");
    samples.raw("challenge.more", &challenge.more);
    let request = rdma::Request { from: ENDPOINT, to: PORT, limits: LIMITS, traffic_class: 106 };
    for (name, opening) in [
        ("profile", Opening::Profile),
        ("maps", Opening::Maps),
        ("rdma-of-class", Opening::Lane(TICKET, LaneRequest::RdmaOfClass(request, CLASS))),
    ] {
        samples.frame(&format!("hello.{name}"), Hello { opening, proof: None });
    }
    samples.frame("answer.profile", Answer::Ok(profile()));
    samples.frame("shape.format-2", Shape { format: Format::V2, ..SHAPE });
    samples.frame("maps.query", MapQuery { seed: 7, number: 300 });
    let news = MapNews { is_confirmed: true, record: Some(vec![8, 9]), lease_micros: Some(300) };
    samples.frame("maps.news", news);
}

fn to_client(samples: &mut Samples) {
    let region = |base, keys| rdma::RemoteRegion { base, bytes: 4096, piece_bits: 30, keys };
    let offer = rdma::Offer {
        addresses: vec![PORT],
        limits: LIMITS,
        traffic_class: 106,
        region: region(8, vec![77]),
        has_atomics: true,
    };
    let service = rdma::Service { offer, class: Some(CLASS), sink: Some(region(16, vec![78])) };
    let extent = Extent { segment: SEGMENT, contents: Contents::Records, used: 8192 };
    let generations = vec![(SEGMENT, Epoch(9))];
    for (name, message) in [
        ("card-absent", ToClient::Card(CardState::Absent)),
        ("card-down", ToClient::Card(CardState::Down("why".into()))),
        ("card-up", ToClient::Card(CardState::Up(service.into()))),
        ("entered-map", ToClient::EnteredMap(300)),
        ("suspended", ToClient::Suspended),
        ("resumed", ToClient::Resumed { epoch: Epoch(300), generations }),
        ("blocks", ToClient::Blocks { request: 5, runs: runs() }),
        ("tick", ToClient::Tick(Tick(201))),
        ("figures", ToClient::Figures(300, (node_stats(), metrics(), profile()).into())),
        ("clean-in-place", ToClient::Job(Job::Clean(vec![extent], Keep::ReadInPlace))),
        ("verify-blocks", ToClient::Job(Job::VerifyBlocks(runs(), Keep::All))),
        ("evacuate", ToClient::Job(Job::Evacuate(runs()))),
    ] {
        samples.frame(&format!("to-client.{name}"), vec![message]);
    }
}

fn to_node(samples: &mut Samples) {
    use {BlockFate::*, BlockSource::*};
    samples.frame("block-sources", [Any, EmptySegments, Spare, Holes]);
    let [a, b, c] = [9, 10, 11].map(Moment);
    samples.frame("block-fates", [Unused, Written(a), Moved(b), InDoubt, Renewed(c), Dead]);

    let request = BlockRequest { number: 5, least: 6, most: 300, source: Spare };
    let verdict = BlockVerdict {
        unnamed: runs(),
        expiries: vec![(SEGMENT, a)],
        evicted_keys: 4,
        kept_keys: 5,
    };
    for (name, message) in [
        ("left-map", ToNode::LeftMap),
        ("enter-map", ToNode::EnterMap(300)),
        ("identify", ToNode::Identify { process_id: 300, program: "kv".into() }),
        ("ask-figures", ToNode::AskFigures(300)),
        ("was-refused", ToNode::WasRefused),
        ("resume", ToNode::Resume { is_set_back: true }),
        ("request-blocks", ToNode::RequestBlocks(request)),
        ("blocks", ToNode::Blocks(runs(), Written(a))),
        ("verified", ToNode::Verified(verdict)),
        ("spared", ToNode::Spared(SEGMENT)),
    ] {
        samples.frame(&format!("to-node.{name}"), vec![message]);
    }
}

fn tcp_lane(samples: &mut Samples) {
    let mut list = Vec::new();
    WireVerb::Mark { address: Address(4096), byte: 7 }.encode(&mut list);
    samples.raw("tcp.mark", &list);
    samples.raw("tcp.stream", &tcp::Request::stream(16).encode());
    samples.raw("tcp.suspended", &tcp::Reply::Suspended.encode());
}

#[test]
fn every_message_that_protocol_2_adds_keeps_its_bytes() {
    let mut samples = Samples::default();
    for add in [openings, to_client, to_node, tcp_lane] {
        add(&mut samples);
    }
    samples.assert_are(include_str!("../../../../fixtures/0.2/wire.txt"));
}
