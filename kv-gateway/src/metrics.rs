//! What a gateway counts, and its page for Prometheus. No label holds a key or a value.

use std::{
    fmt::Write,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{commands::COMMANDS, gateway::Gateway};

/// Only one thread adds to it.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add_one(&self) {
        self.0.store(self.0.load(Relaxed) + 1, Relaxed);
    }
}

/// Those of one event loop, on cache lines of their own.
#[repr(align(64))]
pub struct Counters {
    /// By their place in [`COMMANDS`].
    pub commands: [Counter; COMMANDS.len()],
    pub errors: Counter,
    pub denials: Counter,
    pub doubts: Counter,
    pub overflows: Counter,
    pub rounds: Counter,
}

impl Default for Counters {
    fn default() -> Self {
        let [errors, denials, doubts, overflows, rounds] = Default::default();
        Self {
            commands: std::array::from_fn(|_| Counter::default()),
            errors,
            denials,
            doubts,
            overflows,
            rounds,
        }
    }
}

impl Gateway {
    pub fn sum(&self, counter: impl Fn(&Counters) -> &Counter) -> u64 {
        self.counters.iter().map(|it| counter(it).0.load(Relaxed)).sum()
    }

    pub fn metrics_page(&self) -> String {
        let peers = self.peers.lock();
        let (clients, accepted, refused) =
            (peers.connected.len() as u64, peers.accepted, peers.refused);
        drop(peers);
        let mut page = String::new();
        for (name, help, value) in [
            ("clients", "Open connections.", clients),
            (
                "buffer_bytes",
                "The memory of their requests and replies.",
                self.buffered.load(Relaxed) as u64,
            ),
            ("connections_total", "Connections accepted.", accepted),
            ("refused_connections_total", "Connections refused for --max-clients.", refused),
            (
                "overflows_total",
                "Connections closed for the size of their buffers.",
                self.sum(|it| &it.overflows),
            ),
            (
                "writes_in_doubt_total",
                "Connections closed because a write may have been applied.",
                self.sum(|it| &it.doubts),
            ),
            ("wrong_passwords_total", "Passwords refused.", self.sum(|it| &it.denials)),
            ("errors_total", "Replies that were errors.", self.sum(|it| &it.errors)),
            (
                "batches_total",
                "Batches in which connections shared their round trips.",
                self.sum(|it| &it.rounds),
            ),
        ] {
            page += &family(name, help);
            _ = writeln!(page, "farkv_gateway_{name} {value}");
        }
        page += &family("commands_total", "Commands received.");
        for (index, spec) in COMMANDS.iter().enumerate() {
            let (name, count) = (spec.name, self.sum(|it| &it.commands[index]));
            _ = writeln!(page, r#"farkv_gateway_commands_total{{command="{name}"}} {count}"#);
        }
        page
    }
}

fn family(name: &str, help: &str) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    format!("# HELP farkv_gateway_{name} {help}\n# TYPE farkv_gateway_{name} {kind}\n")
}
