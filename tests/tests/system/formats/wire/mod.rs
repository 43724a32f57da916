//! Every message keeps the bytes that it was released with.

mod v1;
mod v2;

use std::{collections::BTreeMap, fmt::Debug};

use layouts::{
    ClientId, Shape, Transport,
    control::*,
    metrics::{Histogram, Labels, Metrics, Operation, Outcome},
    rdma::{Endpoint, Limits, Network, PortAddress},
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

    /// `golden` has a line for each sample: its name, and its bytes in hexadecimal.
    fn assert_are(&self, golden: &str) {
        let ours = self.0.iter().map(|(name, hex)| format!("{name} {hex}"));
        let changed: Vec<_> = ours.filter(|own| golden.lines().all(|it| it != own)).collect();
        assert!(changed.is_empty(), "these are not as released:\n{}", changed.join("\n"));
        assert_eq!(self.0.len(), golden.lines().count());
    }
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

fn node_stats() -> NodeStats {
    let fields = "region_bytes segment_bytes segments free_segments open_segments \
        cleaning_segments retired_segments lost_segments used_bytes large_bytes clients \
        fenced_clients cleaned_segments moved_bytes evicted_keys denied_connections cpu_micros";
    serde_json::from_value(fields.split(' ').zip(1..).collect()).unwrap()
}
