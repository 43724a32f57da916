//! Feeds any bytes to each of the project's parsers, and checks what must hold of the result.
//!
//! The fuzz targets call these, and so does a seeded test that mutates the samples.

use std::{fmt::Debug, io::Read};

use fabric::{TcpPlan, Verb};
use kv_gateway::resp::{self, Bounds};
use layouts::{
    Address, ClientId, Epoch, Expiries, Geometry, Moment, SegmentId, Shape,
    control::{self, Answer, Challenge, Hello, Opening, Ticket, ToClient, ToNode, Welcome},
    metrics::Metrics,
    record::{self, Found, Header, Manifest, Record, Size},
    region::{self, Entry},
    snapshot::{self, Chain, EntryHead},
    tcp::{self, Request, WireVerb},
};
use serde::{Serialize, de::DeserializeOwned};

/// A parser under test.
pub struct Parser {
    /// What `FARKV_PARSER` calls it.
    pub name: &'static str,
    /// Says whether the bytes were taken, and panics if something does not hold.
    pub feed: fn(&[u8]) -> bool,
    /// Bytes that are taken.
    pub samples: fn() -> Vec<Vec<u8>>,
}

/// Every one.
pub const ALL: [Parser; 7] = [
    Parser { name: "control", feed: control, samples: control_samples },
    Parser { name: "tcp", feed: tcp, samples: tcp_samples },
    Parser { name: "record", feed: record, samples: record_samples },
    Parser { name: "region", feed: region, samples: region_samples },
    Parser { name: "snapshot", feed: snapshot, samples: snapshot_samples },
    Parser { name: "properties", feed: properties, samples: properties_samples },
    Parser { name: "resp", feed: resp, samples: resp_samples },
];

fn geometry() -> Geometry {
    Geometry::new(Shape::new(4 << 20, 1)).expect("it is the smallest")
}

fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut out = Vec::new();
    control::encode_frame(message, &mut out);
    out
}

/// The body of a frame, as each kind of message. What is taken must come back the same.
pub fn control(body: &[u8]) -> bool {
    fn take<T: Serialize + DeserializeOwned + PartialEq + Debug>(body: &[u8]) -> Option<T> {
        let mut input = [&(body.len() as u32).to_le_bytes(), body].concat();
        let message = control::take_frame(&mut input, body.len()).ok()??;
        let again = control::take_frame::<T>(&mut frame(&message), usize::MAX);
        assert_eq!(again.ok().flatten().as_ref(), Some(&message));
        Some(message)
    }
    let welcome = take::<Answer<Welcome>>(body).and_then(Result::ok);
    let report = take::<Metrics>(body).inspect(|it| {
        it.clone().add(it);
        it.series.values().for_each(|series| _ = series.total.quantile(0.99));
    });
    welcome.inspect(|it| _ = Geometry::new(it.admission.shape)).is_some()
        | report.is_some()
        | take::<Challenge>(body).is_some()
        | take::<Hello>(body).is_some()
        | take::<Vec<ToNode>>(body).is_some()
        | take::<Vec<ToClient>>(body).is_some()
}

fn control_samples() -> Vec<Vec<u8>> {
    let opening = Opening::Successor(Ticket { client: ClientId(7), secret: [1; 16] });
    let back = ToNode::Return {
        segment: SegmentId(3),
        used: 4096,
        expiries: Expiries(vec![(Moment(9), 64)]),
    };
    let retired =
        ToClient::Retired { epoch: Epoch(2), segments: vec![SegmentId(300)], pages: true };
    let frames = [
        frame(&Hello { opening, proof: Some([2; 32]) }),
        frame(&vec![back, ToNode::Report(Metrics::default()), ToNode::Goodbye]),
        frame(&vec![ToClient::Ping(Moment(1 << 50)), retired]),
    ];
    frames.map(|it| it[control::FRAME_PREFIX_BYTES..].to_vec()).into()
}

/// A request of a `tcp` lane. Every span must lie in its data or in the results.
pub fn tcp(bytes: &[u8]) -> bool {
    let Some((&header, list)) = bytes.split_first_chunk() else { return false };
    let (request, mut plan) = (Request::decode(header), TcpPlan::default());
    _ = tcp::Reply::decode(header);
    let list = list.get(..request.list_bytes as usize).filter(|_| TcpPlan::admits(request));
    let Some(results) = list.and_then(|it| plan.read(request, it)) else { return false };
    assert!(results.end < 16 << 20 && results.start >= request.data().end + tcp::HEADER_BYTES);
    for verb in plan.verbs.iter().filter(|it| !matches!(it, Verb::Mark { .. })) {
        let (span, within) = (
            verb.target().1.range(),
            if let Verb::Write { .. } = verb { request.data() } else { results.clone() },
        );
        assert!(within.start <= span.start && span.end <= within.end, "{verb:?}");
    }
    true
}

fn tcp_samples() -> Vec<Vec<u8>> {
    let (mut list, address) = (Vec::new(), Address(4096));
    WireVerb::Read { address, bytes: 128 }.encode(&mut list);
    WireVerb::Write { address, bytes: 24 }.encode(&mut list);
    WireVerb::Cas { address, expected: 1, new: 2 }.encode(&mut list);
    WireVerb::Touch { address, byte: 1 }.encode(&mut list);
    WireVerb::Mark { address, byte: 1 }.encode(&mut list);
    vec![[&Request { list_bytes: list.len() as u32, data_bytes: 32 }.encode(), &list[..]].concat()]
}

/// A record, as it is and with its checksum made right, since no fuzzer would guess that.
pub fn record(bytes: &[u8]) -> bool {
    let (geometry, stamp) = (geometry(), geometry().stamp(Address(0), Epoch(0)));
    _ = record::sound_records(bytes, |_| stamp).count();
    _ = record::recover_key(&bytes[..bytes.len().min(64)], stamp, |_| true);
    let Some(header) = Header::read(bytes) else { return false };
    let Some((key, body)) =
        header.key(bytes).zip(bytes.get(header.key_end()..header.covered_end()))
    else {
        return false;
    };
    let mut sealed = vec![0; header.covered_end().next_multiple_of(8)];
    header.encode(&mut sealed, key, body, header.version(), stamp);
    _ = (Found::at(&sealed, geometry.segment_bytes(), stamp), header.is_possible(&geometry));
    let Some(read) = Record::parse(&sealed, stamp) else { return false };
    assert_eq!((read.key, read.body), (key, body));
    if let Some((size, manifest)) =
        header.size().and_then(|it| Some((it, Manifest::parse(body, key.len(), it, &geometry)?)))
    {
        let rest: u32 = size.shares(&manifest.segments, geometry).map(|it| it.1).sum();
        assert_eq!(size.front_bytes(&geometry) + rest, size.value_bytes);
    }
    true
}

fn record_samples() -> Vec<Vec<u8>> {
    let size = Size::of(3, 150_000, &geometry()).expect("it is bulk");
    let manifest = Manifest { segments: vec![SegmentId(1), SegmentId(2)], ..Manifest::default() };
    let records = [
        (Header::new(3, 5, Moment::NEVER, None), b"value".to_vec()),
        (
            Header::new(3, size.body_bytes(3, &geometry()), Moment(5), Some(size)),
            manifest.encode(3),
        ),
    ];
    let encode = |(header, body): (Header, Vec<u8>)| {
        let mut out = vec![0; header.covered_end().next_multiple_of(8)];
        header.encode(&mut out, b"key", &body, 9.into(), geometry().stamp(Address(0), Epoch(0)));
        out
    };
    records.map(encode).into()
}

/// A region's header, and an entry of its table.
pub fn region(bytes: &[u8]) -> bool {
    let entry = bytes.first_chunk().and_then(|it| Entry::parse(it, &geometry()));
    entry.inspect(|it| it.write(Address(0), &mut |_, _| {})).is_some()
        | region::Header::parse(bytes).is_ok()
}

fn region_samples() -> Vec<Vec<u8>> {
    let mut all = vec![0; 4 << 20];
    region::format(&geometry())
        .iter()
        .for_each(|(at, it)| all[at.0 as usize..][..it.len()].copy_from_slice(it));
    [0, geometry().entry_address(SegmentId(0)).0 as usize]
        .map(|at| all[at..][..Entry::BYTES].to_vec())
        .into()
}

/// A snapshot, and the entries of one whose blocks are sound.
pub fn snapshot(bytes: &[u8]) -> bool {
    let as_it_is = kv_client::snapshot::verify(bytes).is_ok();
    let sealed = in_blocks(bytes);
    as_it_is
        | kv_client::snapshot::verify(&sealed[..])
            .inspect(|it| assert_eq!(it.bytes, sealed.len() as u64))
            .is_ok()
}

fn in_blocks(entries: &[u8]) -> Vec<u8> {
    let (mut out, mut chain) = (snapshot::header(), Chain::default());
    entries.chunks(11).chain([&[][..]]).for_each(|it| out.extend([&chain.link(it), it].concat()));
    out
}

fn snapshot_samples() -> Vec<Vec<u8>> {
    let entry = [
        &EntryHead { key_bytes: 3, value_bytes: 5, expiry: Moment::NEVER }.encode(),
        &b"keyvalue"[..],
    ]
    .concat();
    vec![in_blocks(&entry), entry.repeat(3)]
}

/// A workload's properties.
pub fn properties(bytes: &[u8]) -> bool {
    let entries = ycsb::java::decode(bytes).and_then(|text| ycsb::java::parse(&text));
    entries
        .inspect(|all| {
            assert!(
                all.iter().map(|it| it.name.len() + it.value.len()).sum::<usize>()
                    <= 3 * bytes.len()
            )
        })
        .is_ok()
}

fn properties_samples() -> Vec<Vec<u8>> {
    let text =
        "\u{feff}# note\r\nrecordcount = 10 \\\r\n  00\n!x\na\\:b\\u00e9 : \\t\\ud83d\\ude00\r";
    vec![text.into(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()]
}

/// What a Redis client sends. It must read the same however it is cut.
pub fn resp(bytes: &[u8]) -> bool {
    let bounds = Bounds { request_bytes: 1 << 20, is_authenticated: bytes.len().is_multiple_of(2) };
    let read = |piece: usize, ahead: usize| {
        let (mut parser, mut rest, mut requests) = (resp::Parser::default(), bytes, Vec::new());
        loop {
            _ = parser.peek(ahead, bounds);
            match parser.peek(0, bounds).map(|it| it.is_some()) {
                Ok(true) => {
                    requests.push(Vec::from_iter(parser.take().args().from(0).map(<[u8]>::to_vec)))
                }
                Ok(false) if !rest.is_empty() => {
                    _ = parser.fill(|room| (&mut rest).take(piece as u64).read(room))
                }
                end => return (requests, end),
            }
            assert!(parser.weight() <= (1 << 16) + 64 * bytes.len());
        }
    };
    let whole = read(usize::MAX, 0);
    assert!(whole == read(1, 0) && whole == read(7, 2));
    whole.1.is_ok() && !whole.0.is_empty()
}

fn resp_samples() -> Vec<Vec<u8>> {
    let arrays =
        "*3\r\n$3\r\nSET\r\n$0\r\n\r\n$4\r\na\r\nb\r\n*0\r\n*2\r\n$3\r\nGET\r\n$1\r\nk\r\n";
    vec![arrays.into(), format!("set 'a\\'b' \"c\\x41\\n\"\r\n\nPING\n{arrays}").into()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mutated_samples_break_no_parser() {
        for Parser { name, feed, samples } in ALL {
            let (mut rng, samples, mut taken) = (fastrand::Rng::with_seed(1), samples(), 0);
            assert!(samples.iter().all(|it| feed(it)), "{name}");
            for _ in 0..20_000 {
                let mut bytes = samples[rng.usize(..samples.len())].clone();
                for _ in 0..rng.usize(1..4) {
                    let (at, run) = (rng.usize(..=bytes.len()), rng.usize(..9));
                    let (end, byte) =
                        (bytes.len().min(at + run), [0, 255, rng.u8(..)][rng.usize(..3)]);
                    match rng.u8(..4) {
                        0 => bytes[at..end].fill(byte),
                        1 => bytes.iter_mut().skip(at).take(1).for_each(|it| *it ^= 1 << (run % 8)),
                        2 => _ = bytes.drain(at..end),
                        _ => _ = bytes.splice(at..at, vec![byte; run]),
                    }
                }
                taken += usize::from(feed(&bytes));
            }
            assert!((100..19_990).contains(&taken), "{name} took {taken}");
        }
    }
}
