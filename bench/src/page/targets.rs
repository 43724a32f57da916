//! The targets, each beside what was measured.

use super::{
    figure::{
        Figure, Metric, bytes_an_entry, count, decimals, rate, rate_on_one_core, ratio, round_trips,
    },
    table::{Table, cases},
};
use crate::{
    lab::Data,
    raw::{Case, Raw, Results, Series},
    row::Row,
    rows::{gateway, large, names::*, pools},
};

#[derive(Clone, Copy)]
enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

use Bound::{AtLeast, AtMost};

impl Bound {
    fn holds(self, figure: f64) -> bool {
        match self {
            AtLeast(bound) => figure >= bound,
            AtMost(bound) => figure <= bound,
        }
    }

    /// With as many digits as it takes for a near miss not to look like a hit.
    fn show(self, figure: &Figure) -> String {
        let (median, AtLeast(bound) | AtMost(bound)) = (figure.median(), self);
        let is_clear = |&decimals: &usize| {
            let shown = format!("{median:.decimals$}").parse().unwrap_or(bound);
            self.holds(shown) == self.holds(median)
        };
        let decimals = (decimals(median).min(2)..6).find(is_clear).unwrap_or(6);
        format!("{figure:.decimals$}")
    }
}

struct Targets<'a> {
    results: &'a Results,
    table: Table,
    met: usize,
    all: usize,
}

/// A sentence on how many are met, and the table.
pub fn section(results: &Results) -> String {
    let table = Table::new(["transport", "work", "figure", "target", KEYS[0], KEYS[1], "met"]);
    let mut targets = Targets { results, table, met: 0, all: 0 };
    targets.speed();
    targets.round_trips();
    targets.memory();
    targets.large_values();
    targets.full_caches();
    targets.gateway();
    let Targets { table, met, all, .. } = targets;
    format!(
        "## Targets\n\n{met} of {all} are met. A figure \"÷ X\" is FarKV's throughput over X's, \
         unless it names another quantity.\n\n{table}\n"
    )
}

impl Targets<'_> {
    fn speed(&mut self) {
        for work in ["A", "B", "C"] {
            self.against_servers(Row::Tcp, work, ("cold, ", [COLD, VALKEY, MEMCACHED]), 2.5);
        }
        for work in ["A", "B", "C"] {
            self.against_servers(Row::Tcp, work, ("four new clients, ", SHARED), 1.2);
        }
        self.by_keys(
            Row::Rdma,
            "GET",
            1,
            "÷ the rate of `ib_read_lat`",
            AtLeast(0.85),
            |raw, case| {
                let theirs = Figure::of(raw, READ_LATENCY, case, |run| {
                    Some(1.0 / count(run, "typical_us")?)
                });
                Figure::of(raw, FARKV, case, rate)?.over(&theirs?)
            },
        );
        for work in ["GET", "PUT"] {
            let (raw, case) = (self.results.get(&Row::Cluster), Case::new(work, KEYS[0], 32));
            let figure = raw.and_then(|raw| ratio(raw, &case, [ONE_MEMBER, ONE_NODE], rate));
            let (work, what) =
                (format!("{work}, 32 at a time"), "a cluster of one node ÷ that node alone");
            self.add(Row::Cluster, &work, what, AtLeast(0.9), &[figure]);
        }
        self.against(Row::Get, "GET", 1, FLOOR, 0.9);
        self.against(Row::Get, "GET", 1, PAPAYA, 1.0);
        self.against(Row::Get, "GET", 1, DASHMAP, 1.0);
        self.against(Row::Get, "GET", 32, FLOOR, 0.9);
        self.against(Row::Put, "PUT", 1, DASHMAP, 0.9);
        self.against(Row::Put, "PUT", 1, LMDB, 2.5);
        self.against(Row::Put, "PUT", 32, DASHMAP, 1.5);
        for work in ["A", "B", "C"] {
            self.against_servers(Row::Unix, work, ("", [FARKV, VALKEY, MEMCACHED]), 10.0);
        }
        for pipeline in [1, 32] {
            let figure = "gain from a second process ÷ the floor's";
            self.by_keys(Row::Scaling, "B", pipeline, figure, AtLeast(0.85), |raw, case| {
                let gain = |subjects| ratio(raw, case, subjects, rate);
                gain([TWO_PROCESSES, FARKV])?.over(&gain([TWO_FLOORS, FLOOR])?)
            });
        }
        for work in ["A", "B", "C"] {
            self.against_servers(Row::Tcp, work, ("warm, ", [FARKV, VALKEY, MEMCACHED]), 1.2);
        }
        for (row, peer, least) in [(Row::Rdma, BARE, 0.9), (Row::Lane, DASHMAP_GET, 1.0)] {
            for Case { work, pipeline, .. } in Case::all(&["GET", "PUT"], &[""], &[1, 32]) {
                self.against(row, &work, pipeline, peer, least);
            }
        }
    }

    fn round_trips(&mut self) {
        for (row, work) in [(Row::Tcp, "C"), (Row::Rdma, "GET")] {
            // One at a time, no call can be answered by another in its batch.
            let pipeline = if row == Row::Tcp { 32 } else { 1 };
            self.by_keys(row, work, pipeline, "round trips, warm", AtMost(1.05), |raw, case| {
                Figure::of(raw, FARKV, case, round_trips)
            });
        }
        for row in [Row::Trips, Row::Rdma] {
            let figure = self.results.get(&row).and_then(|raw| {
                Figure::of(raw, ONE_KEY, cases(raw, &[ONE_KEY]).first()?, round_trips)
            });
            let work = "PUT of one key by several clients";
            self.add(row, work, "round trips", AtMost(2.05), &[figure]);
        }
    }

    fn memory(&mut self) {
        let (raw, case) = (self.results.get(&Row::Memory), &Case::default());
        let used = raw.and_then(|raw| ratio(raw, case, [FARKV, VALKEY], |run| count(run, "bytes")));
        let figure = "bytes ÷ Valkey's `used_memory`";
        self.add(Row::Memory, "records and index", figure, AtMost(1.0), &[used]);
        let entry = raw.and_then(|raw| Figure::of(raw, CACHE, case, bytes_an_entry));
        let figure = format!("bytes an entry; the bound is 32 beyond a key of {}", Data::KEY_BYTES);
        self.add(Row::Memory, CACHE, &figure, AtMost(32.0 + Data::KEY_BYTES as f64), &[entry]);
    }

    fn large_values(&mut self) {
        for (row, works, subjects, peer, least) in [
            (Row::Large, &["GET", "PUT"][..], [FARKV, MEMCPY], MEMCPY, 0.8),
            (
                Row::Python,
                &["GET", "GET into", "PUT"],
                [FARKV, REDIS_PY],
                "redis-py, from Python",
                5.0,
            ),
            (Row::Rdma, &["GET"], [LARGE, BANDWIDTH], "`ib_read_bw`", 0.9),
            (Row::Rdma, &["PUT"], [LARGE, BANDWIDTH], "`ib_write_bw`", 0.9),
        ] {
            for work in works {
                let figure = self
                    .results
                    .get(&row)
                    .and_then(|raw| ratio(raw, &large::case(work), subjects, rate));
                self.add(
                    row,
                    &format!("{work}, 32 MiB"),
                    &format!("÷ {peer}"),
                    AtLeast(least),
                    &[figure],
                );
            }
        }
    }

    fn full_caches(&mut self) {
        let Some(raw) = self.results.get(&Row::Pools) else { return };
        for Series { subject, case, .. } in &raw.series {
            let against = |peer| (format!("÷ {peer}"), ratio(raw, case, [subject, peer], rate));
            let mut all = match (subject.as_str(), case.work.as_str()) {
                (ON_SHM, pools::EACH_READ) => {
                    let of = |case: &Case| Figure::of(raw, subject, case, rate);
                    let against = |name: &str, work| {
                        let figure =
                            of(case).zip(of(&case.doing(work))).and_then(|(a, b)| a.over(&b));
                        ((format!("÷ with {name}"), figure), AtLeast(0.9))
                    };
                    vec![
                        against("no reads", "PUT"),
                        against("one batch read", pools::ONE_BATCH_READ),
                    ]
                }
                (ON_TCP, pools::PRESENCE) => vec![(against(MOONCAKE), AtLeast(1.5))],
                (ON_TCP, "GET" | "PUT") => {
                    vec![(against(MOONCAKE), AtLeast(1.5)), (against(SOCKET), AtLeast(0.8))]
                }
                (ON_SHM, "GET" | "PUT") => vec![(against(MEMCPY), AtLeast(0.8))],
                _ => Vec::new(),
            };
            if (subject.as_str(), case.work.as_str(), case.level) == (ON_SHM, "PUT", 256 << 10) {
                let share: Metric =
                    |run| Some(100.0 * run.get("node_seconds")? / run.get("client_seconds")?);
                let what = "the node's CPU time, % of the client's".to_owned();
                all.push(((what, Figure::of(raw, subject, case, share)), AtMost(2.0)));
            }
            let transport = if subject == ON_TCP { "tcp" } else { "shm" };
            for ((what, figure), bound) in all {
                self.add_on(
                    transport,
                    &format!("full cache: {}", pools::label(case)),
                    &what,
                    bound,
                    &[figure],
                );
            }
        }
    }

    fn gateway(&mut self) {
        let Some(raw) = self.results.get(&Row::Gateway) else { return };
        for case in cases(raw, &[FARKV]) {
            let least = if case.pipeline == gateway::PIPELINES[0] { 1.0 } else { 1.5 };
            let work = format!("gateway: {}, {} at a time", case.work, case.pipeline);
            self.add(
                Row::Gateway,
                &work,
                "÷ Valkey",
                AtLeast(least),
                &[ratio(raw, case, [FARKV, VALKEY], rate)],
            );
        }
    }

    fn against(&mut self, row: Row, work: &str, pipeline: u16, peer: &str, least: f64) {
        let (metric, note): (Metric, _) = match row {
            Row::Put => (rate_on_one_core, ", cleaner counted"),
            _ => (rate, ""),
        };
        self.by_keys(
            row,
            work,
            pipeline,
            &format!("÷ {peer}{note}"),
            AtLeast(least),
            |raw, case| ratio(raw, case, [FARKV, peer], metric),
        );
    }

    fn against_servers(
        &mut self,
        row: Row,
        work: &str,
        (how, [ours, peers @ ..]): (&str, [&str; 3]),
        least: f64,
    ) {
        let figure = &format!("{how}÷ the faster of Valkey and memcached");
        self.by_keys(row, work, 32, figure, AtLeast(least), |raw, case| {
            let [a, b] = peers.map(|peer| ratio(raw, case, [ours, peer], rate));
            Some(std::cmp::min_by(a?, b?, |a, b| a.median().total_cmp(&b.median())))
        });
    }

    fn by_keys(
        &mut self,
        row: Row,
        work: &str,
        pipeline: u16,
        figure: &str,
        bound: Bound,
        compute: impl Fn(&Raw, &Case) -> Option<Figure>,
    ) {
        let figures =
            KEYS.map(|keys| compute(self.results.get(&row)?, &Case::new(work, keys, pipeline)));
        self.add(row, &format!("{work}, {pipeline} at a time"), figure, bound, &figures);
    }

    /// `figures` has one for each distribution, or one that does not depend on it.
    fn add(&mut self, row: Row, work: &str, what: &str, bound: Bound, figures: &[Option<Figure>]) {
        let transport = match row {
            Row::Tcp | Row::Trips | Row::Cluster => "tcp",
            Row::Rdma if self.results.get(&row).is_some_and(|raw| raw.emulated) => "rdma, emulated",
            Row::Rdma => "rdma",
            Row::Lane => "instant lane",
            Row::Memory => "all",
            _ => "shm",
        };
        self.add_on(transport, work, what, bound, figures);
    }

    fn add_on(
        &mut self,
        transport: &str,
        work: &str,
        what: &str,
        bound: Bound,
        figures: &[Option<Figure>],
    ) {
        let holding = figures.iter().map(|it| it.as_ref().map(|it| bound.holds(it.median())));
        let verdict = match holding.collect::<Option<Vec<_>>>().as_deref() {
            None => "not measured".to_owned(),
            Some([true] | [true, true]) => "yes".to_owned(),
            Some(&[uniform, zipfian]) if uniform || zipfian => {
                format!("**{} only**", KEYS[usize::from(zipfian)])
            }
            Some(_) => "**no**".to_owned(),
        };
        self.met += usize::from(verdict == "yes");
        self.all += 1;
        let target = match bound {
            AtLeast(least) => format!("≥ {least}"),
            AtMost(most) => format!("≤ {most}"),
        };
        let [uniform, zipfian] = [0, 1].map(|index| match figures.get(index) {
            Some(Some(figure)) => bound.show(figure),
            _ => String::new(),
        });
        self.table.row([transport, work, what, &target, &uniform, &zipfian, &verdict]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raw::run;

    #[test]
    fn a_target_is_met_only_with_both_distributions_against_the_faster_peer() {
        let mut raw = Raw::default();
        for (work, keys, ours) in [
            ("A", "uniform", 1200.0),
            ("A", "zipfian", 1500.0),
            ("B", "uniform", 1199.0),
            ("B", "zipfian", 1500.0),
            ("C", "uniform", 1500.0),
        ] {
            for (subject, operations) in [(FARKV, ours), (VALKEY, 500.0), (MEMCACHED, 1000.0)] {
                let counts = run([("operations", operations * 1e6), ("seconds", 1.0)]);
                raw.add(subject, &Case::new(work, keys, 32), counts);
            }
        }
        let page = section(&[(Row::Tcp, raw)].into());
        let lines =
            page.lines().filter(|line| line.starts_with("| tcp") && line.contains("warm, ÷"));
        let ends: Vec<_> = lines.map(|line| line.split_once("≥ 1.2 ").unwrap().1).collect();
        let expected = [
            "| 1.20 | 1.50 | yes |",
            "| 1.199 | 1.50 | **zipfian only** |",
            "| 1.50 |  | not measured |",
        ];
        assert_eq!(ends, expected);
        assert!(page.contains("\n1 of "), "{page}");
    }
}
