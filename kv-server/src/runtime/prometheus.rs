//! A node's figures and its clients', in Prometheus's text format. No label holds a key or a value.

use std::fmt::{self, Display, Formatter};

use layouts::{
    control::NodeStats,
    metrics::{Histogram, Labels, Metrics, Series},
};

use crate::node::{Penalty, Stragglers};

pub struct Page<'a> {
    pub node: NodeStats,
    pub serves_rdma: bool,
    pub clients: &'a Metrics,
    pub stragglers: &'a Stragglers,
}

type Part = fn(&Series) -> &Histogram;

fn family(f: &mut Formatter<'_>, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(f, "# HELP farkv_{name} {help}\n# TYPE farkv_{name} {kind}")
}

fn labels(&Labels { operation, transport, outcome, .. }: &Labels) -> String {
    format!(
        r#"operation="{}",transport="{transport}",outcome="{}""#,
        operation.name(),
        outcome.name()
    )
}

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { node, serves_rdma, clients, stragglers } = self;
        let single: [(_, _, &dyn Display); _] = [
            ("region_bytes", "The size of the region.", &node.region_bytes),
            ("segment_bytes", "The size of a segment.", &node.segment_bytes),
            (
                "used_bytes",
                "Bytes in segments that are not yet cleaned, live or dead.",
                &node.used_bytes,
            ),
            (
                "large_value_bytes",
                "Bytes in the whole segments of large values.",
                &node.large_bytes,
            ),
            ("serving_rdma", "1 while its card serves, and otherwise 0.", &u8::from(*serves_rdma)),
            ("clients", "Connected clients.", &node.clients),
            ("fenced_clients_total", "Clients that died or were cut off.", &node.fenced_clients),
            (
                "suspensions_total",
                "Suspensions of clients that held up memory.",
                &stragglers.suspensions,
            ),
            (
                "denied_connections_total",
                "Connections turned away for their tokens.",
                &node.denied_connections,
            ),
            ("cleaned_segments_total", "Segments cleaned.", &node.cleaned_segments),
            ("moved_bytes_total", "Bytes that cleaning has moved.", &node.moved_bytes),
            ("evicted_keys_total", "Keys evicted.", &node.evicted_keys),
            ("cpu_seconds_total", "The CPU time of the node.", &(node.cpu_micros as f64 / 1e6)),
            (
                "client_reconnections_total",
                "Sessions begun because one had ended.",
                &clients.reconnections,
            ),
            ("client_fallbacks_total", "Moves of a client from rdma to tcp.", &clients.fallbacks),
            ("client_returns_total", "Moves of a client from tcp to rdma.", &clients.returns),
        ];
        for (name, help, value) in single {
            family(f, name, if name.ends_with("_total") { "counter" } else { "gauge" }, help)?;
            writeln!(f, "farkv_{name} {value}")?;
        }

        family(f, "segments", "gauge", "Segments by state. Any that are lost are a fault.")?;
        let states = [
            ("free", node.free_segments),
            ("open", node.open_segments),
            ("cleaning", node.cleaning_segments),
            ("retired", node.retired_segments),
            ("lost", node.lost_segments),
        ];
        let sealed = node.segments.saturating_sub(states.iter().map(|it| it.1).sum());
        for (state, count) in states.into_iter().chain([("sealed", sealed)]) {
            writeln!(f, r#"farkv_segments{{state="{state}"}} {count}"#)?;
        }

        family(
            f,
            "late_clients_total",
            "counter",
            "Penalties of the latest clients that were late.",
        )?;
        for (name, penalty, count) in &stragglers.latest {
            let penalty = if *penalty == Penalty::Fenced { "fenced" } else { "suspended" };
            writeln!(f, r#"farkv_late_clients_total{{{name},penalty="{penalty}"}} {count}"#)?;
        }

        family(f, "client_calls_total", "counter", "Calls that clients have reported.")?;
        for (key, series) in &clients.series {
            writeln!(f, "farkv_client_calls_total{{{}}} {}", labels(key), series.calls)?;
        }
        let parts: [(_, _, Part); _] = [
            ("client_call_seconds", "The whole time of a sample of calls.", |it| &it.total),
            ("client_wire_seconds", "The part of that spent waiting for verbs.", |it| &it.on_wire),
            ("client_own_seconds", "The rest of it, in the client.", |it| &it.in_client),
        ];
        for (name, help, part) in parts {
            family(f, name, "histogram", help)?;
            for (labels, histogram) in
                clients.series.iter().map(|(key, it)| (labels(key), part(it)))
            {
                let mut count = 0u64;
                for (bound, more) in histogram.buckets() {
                    count = count.saturating_add(more);
                    let bound = bound.map_or("+Inf".to_owned(), |it| it.as_secs_f64().to_string());
                    writeln!(f, r#"farkv_{name}_bucket{{{labels},le="{bound}"}} {count}"#)?;
                }
                writeln!(f, "farkv_{name}_sum{{{labels}}} {}", histogram.sum().as_secs_f64())?;
                writeln!(f, "farkv_{name}_count{{{labels}}} {count}")?;
            }
        }
        Ok(())
    }
}
