//! The page's first screen: costs beside the published stores', and speed beside the peers'.

use super::{
    figure::{Figure, Metric, rate, ratio, round_trips, verbs},
    table::{Table, cases},
};
use crate::{
    raw::{Case, Results},
    row::Row,
    rows::{counts, names::*, trips},
};

pub fn section(results: &Results) -> String {
    let summary = Summary(results);
    [summary.costs(), summary.beside_valkey(), summary.beside_mooncake()].concat()
}

struct Summary<'a>(&'a Results);

impl Summary<'_> {
    fn costs(&self) -> String {
        let trips = |subject, work| self.cost(Row::Trips, subject, work);
        let new = |format: usize, work| self.cost(Row::Counts, FORMATS[format - 1], work);
        let mut table = Table::new([
            "round trips / verbs",
            "GET, cached",
            "GET, not cached",
            "update, cached",
            "update, not cached",
            "insert",
        ]);
        table.row([
            "**FarKV**".into(),
            trips(CACHED, trips::GET),
            trips(UNCACHED, trips::GET),
            trips(CACHED, trips::PUT),
            trips(UNCACHED, trips::PUT),
            new(2, counts::LOAD),
        ]);
        for format in [2, 1] {
            table.row([
                format!(
                    "**FarKV**, [a new client](#what-a-new-clients-call-costs) on format {format}"
                ),
                String::new(),
                new(format, counts::GETS),
                String::new(),
                new(format, counts::FIRST_PUT),
                new(format, counts::LOAD),
            ]);
        }
        format!(
            "## At a glance\n\n{table}{}\n\
             FarKV's first line is on region format 2, and \"not cached\" there means that the cache is off. \
             An insert includes its share of growing the index. When {SHARERS} new clients update the same \
             zipfian keys, a call of workload A costs {}.\n\n",
            include_str!("published.md"),
            new(2, counts::SHARED_A)
        )
    }

    fn beside_valkey(&self) -> String {
        let corner = "speed ÷ Valkey's: 100 bytes, 32 at a time, zipfian";
        let mut table = Table::new([corner, "A, 50% reads", "B, 95% reads", "C, only reads"]);
        for (name, row, subjects) in [
            ("`shm`, against a Unix socket", Row::Unix, [FARKV, VALKEY]),
            ("`tcp`, a warm client", Row::Tcp, [FARKV, VALKEY]),
            ("`tcp`, a new client", Row::Tcp, [COLD, VALKEY]),
            ("`tcp`, four new clients on the two cores", Row::Tcp, [SHARED[0], SHARED[1]]),
        ] {
            let speed = |work| self.speed(row, &Case::new(work, KEYS[1], 32), subjects);
            table.row([name.into()].into_iter().chain(["A", "B", "C"].map(speed)));
        }
        format!("{table}\n")
    }

    fn beside_mooncake(&self) -> String {
        let Some(raw) = self.0.get(&Row::Pools) else { return String::new() };
        let of = |work| cases(raw, &[MOONCAKE]).into_iter().filter(move |it| it.work == work);
        let corner = "speed ÷ Mooncake Store's: a full cache, on `tcp`".into();
        let sizes = of("PUT").map(|case| format!("{} KiB", case.level >> 10));
        let mut table = Table::new([corner].into_iter().chain(sizes));
        for work in ["PUT", "GET"] {
            let speeds = of(work).map(|case| self.speed(Row::Pools, case, [ON_TCP, MOONCAKE]));
            table.row([work.into()].into_iter().chain(speeds));
        }
        format!("{table}\n")
    }

    fn cost(&self, row: Row, subject: &str, work: &str) -> String {
        let of = |metric: Metric| {
            Some(Figure::of(self.0.get(&row)?, subject, &Case::new(work, "", 0), metric)?.median())
        };
        shown(
            of(round_trips).zip(of(verbs)).map(|(trips, verbs)| format!("{trips:.2} / {verbs:.2}")),
        )
    }

    fn speed(&self, row: Row, case: &Case, subjects: [&str; 2]) -> String {
        let figure = self.0.get(&row).and_then(|raw| ratio(raw, case, subjects, rate));
        shown(figure.map(|it| format!("{:.2}", it.median())))
    }
}

fn shown(figure: Option<String>) -> String {
    figure.unwrap_or("not measured".into())
}
