//! Each row's part of the page: what was done, its tables and its chart.

use anyhow::Result;

use super::{
    chart::{self, Axis, Bars, Lines},
    figure::*,
    table::{Column, Table, cases, each, figures, label},
};
use crate::{
    raw::{Case, Raw, Results},
    row::Row,
    rows::{cluster, instructions, large, names::*, pools},
};

const RATE: &str = "million operations a second";
const WARM: &str = "FarKV, warm";
const SERVERS: [&str; 3] = [FARKV, VALKEY, MEMCACHED];
const ROUND_TRIPS: Column = ("FarKV's round trips", FARKV, round_trips);
const CLEANED: Metric = |run| count(run, "cleaned_segments");

pub struct Page {
    pub text: String,
    /// The name and the text of each file.
    pub charts: Vec<(String, String)>,
}

impl Page {
    pub fn row(&mut self, row: Row, raw: &Raw) -> Result<()> {
        let heading =
            |title, text| format!("## {title}\n\n{} records. {text}", thousands(raw.records));
        match row {
            Row::Get => {
                self.say(heading(
                    "GET on `shm`",
                    "`null` is a store that does nothing, so it shows the driver's own cost.",
                ));
                self.compare(row, raw, &each(&[FARKV, FLOOR, PAPAYA, DASHMAP, LMDB], rate))?;
                self.driver_cost(raw);
            }
            Row::Put => {
                self.say(heading(
                    "PUT on `shm`",
                    "The keys exist, and the log has wrapped. Cleaning runs on another core, so a run's time is \
                     the longer of two: the time on the clock, and the CPU time of the client, its cleaner and \
                     the node together.",
                ));
                self.compare(row, raw, &each(&[FARKV, DASHMAP, LMDB], rate_on_one_core))?;
                let columns =
                    [("FarKV by the clock alone", FARKV, rate as Metric), (NULL, NULL, rate)];
                self.table(
                    raw,
                    RATE,
                    &[&columns[..], &[("segments cleaned in a run", FARKV, CLEANED)]].concat(),
                );
                let full = [("% of the region live", FULLNESS, percent_full as Metric)];
                self.say(figures(raw, "store for", |case| format!("{} keys", case.keys), &full));
            }
            Row::Unix => {
                self.say(heading(
                    "Workloads A, B and C on one host",
                    "FarKV is on `shm` and its log has wrapped. The peers are on Unix sockets.",
                ));
                self.compare(row, raw, &each(&SERVERS, rate))?;
            }
            Row::Scaling => {
                self.say(heading(
                    "Two client processes",
                    "They share a node on `shm`. The floor loops only read, as two threads on one mapping.",
                ));
                self.table(raw, RATE, &each(&[FARKV, TWO_PROCESSES, FLOOR, TWO_FLOORS], rate));
            }
            Row::Counts => self.counts(raw),
            Row::Tcp => {
                self.say(heading(
                    "Workloads A, B and C on `tcp`",
                    "All are on loopback. The cold client is a new process for each run, with the default \
                     cache and no warm-up. The warm client has written every key \
                     and has room to cache them all. FarKV's client and node poll their socket briefly before \
                     they sleep on it. Valkey and memcached sleep at once, so with one client their \
                     figures include the time to wake up.",
                ));
                let mut columns = each(&[COLD, FARKV, VALKEY, MEMCACHED], rate);
                columns[1].0 = WARM;
                self.compare(row, raw, &columns)?;
                self.say(format!(
                    "Below, {SHARERS} new processes share the keys, and the machine's cores. The runs are short, \
                     so FarKV's figures include the page faults of each client as it first fills its cache."
                ));
                self.table(raw, RATE, &each(&SHARED, rate));
                let mut columns = each(&[COLD, SHARED[0], FARKV], round_trips);
                columns[2].0 = WARM;
                self.table(raw, "round trips", &columns);
            }
            Row::Rdma => self.rdma(raw),
            Row::Lane => {
                self.say(heading(
                    "The client's own time",
                    "The \"instant lane\" is `shm` without its fast path: the client uses its caches and posts \
                     batches of verbs as it would to a card, and they complete at once. The times include the \
                     driver's own, and the memory accesses that a card would do, so they are an upper bound.",
                ));
                let times = each(&[FARKV, DASHMAP_GET], nanoseconds);
                self.table(raw, "nanoseconds an operation", &[&times[..], &[ROUND_TRIPS]].concat());
            }
            Row::Instructions => {
                self.say(
                    "## Instructions\n\nCallgrind's count for the calling thread, with the loop that \
                     makes the calls. The keys exist and have 16 bytes, the store's seed is fixed, and \
                     nothing needs cleaning. Two runs agree to within 0.3%, so each figure is from one. \
                     `scripts/instructions COMMIT` compares the working tree with a commit.",
                );
                let label = |case: &Case| {
                    format!("{} of {} bytes, {} at a time", case.work, case.level, case.pipeline)
                };
                let columns = each(&instructions::LANES, |run| count(run, "instructions"));
                self.say(figures(raw, "instructions a call", label, &columns));
            }
            Row::Trips => self.operations(raw, "`tcp`"),
            Row::Memory => self.memory(raw),
            Row::Large => {
                self.say(
                    "## Large values on `shm`\n\nEight values of 32 MiB, to and from one buffer, with \
                     their checksums. `memcpy` is the C library's, between such a buffer and eight \
                     places on huge pages.",
                );
                self.bandwidth(raw, [FARKV, MEMCPY]);
            }
            Row::Python => {
                self.say(
                    "## Large values from Python\n\nEight values of 32 MiB. FarKV is on `shm`, and \
                     Valkey on a Unix socket. `GET` makes a new `bytes`. redis-py cannot read into \
                     a buffer, so it does that for `GET into` too.",
                );
                self.bandwidth(raw, [FARKV, REDIS_PY]);
            }
            Row::Pools => {
                self.say(
                    "## Large values in a full cache\n\nEach store has 1 GiB, is full, and is called from \
                     Python, in batches to and from one buffer. Every PUT is of a new key, and GETs go \
                     through the newest 128 MiB. For \"each read\", every batch is read back outside the \
                     time. \"One batch read\" is its control: it reads as much, but always the same values, so \
                     it disturbs the CPU's caches alike and leaves the other values unread. \
                     Mooncake Store is on TCP with its connection pool, and its checksums off. \
                     A put that it refuses for lack of room is made again. The bare socket and `memcpy` \
                     move a batch as one piece.",
                );
                let megabytes: Metric = |run| Some(rate(run)? * count(run, "value_bytes")?);
                let columns = each(&[ON_TCP, MOONCAKE, SOCKET, ON_SHM, MEMCPY], megabytes);
                self.say(figures(raw, "MB a second", pools::label, &columns));
                self.say("Presence is asked for 128 keys at a time, by a client that has seen none of them.");
                let keys: Metric = |run| Some(count(run, "keys")? / count(run, "seconds")? / 1e6);
                let columns = each(&[ON_TCP, MOONCAKE, ON_SHM], keys);
                self.say(figures(raw, "million keys a second", pools::label, &columns));
            }
            Row::Gateway => {
                self.say(heading(
                    "The Redis gateway",
                    "`valkey-benchmark` has 50 connections on loopback, and values of 100 bytes. The gateway \
                     is on `shm`, and its node's log has wrapped. Each server has one thread for its \
                     connections, and `valkey-benchmark` takes the other core.",
                ));
                self.table(raw, RATE, &each(&[FARKV, VALKEY], rate));
            }
            Row::Snapshots => {
                self.say(heading(
                    "Snapshots",
                    "`kv dump`, and `kv restore` into an empty node, on `shm`. Valkey runs `SAVE` \
                     uncompressed, which stops its clients, and loads as it starts. Both sync the \
                     file to the disk, and read it from the page cache.",
                ));
                let mut columns = each(&[FARKV, VALKEY], |run| count(run, "seconds"));
                columns
                    .push(("FarKV's file, MB", FARKV, |run| Some(count(run, "file_bytes")? / 1e6)));
                columns.push(("Valkey's", VALKEY, |run| Some(count(run, "file_bytes")? / 1e6)));
                columns.push(("`kv`'s own memory, MB", FARKV, |run| {
                    Some(count(run, "memory_bytes")? / 1e6)
                }));
                self.say(figures(raw, "seconds", |case| case.work.clone(), &columns));
            }
            Row::Cluster => self.cluster(raw)?,
            Row::Latency => self.latency(raw)?,
            Row::Sizes => self.sizes(raw)?,
            Row::Fullness => {
                self.say(heading(
                    "Throughput against how full the store is",
                    "PUT of existing keys on `shm`, in nodes of several sizes whose logs have wrapped.",
                ));
                self.fullness(raw)?;
            }
        }
        Ok(())
    }

    pub fn node_cpu(&mut self, results: &Results) -> Result<()> {
        const UNIT: &str = "server's CPU ms per million operations";
        let rows = [(Row::Unix, "shm or Unix socket"), (Row::Tcp, "tcp")];
        let rows: Vec<_> =
            rows.iter().filter_map(|(row, on)| Some((results.get(row)?, on))).collect();
        if rows.is_empty() {
            return Ok(());
        }
        self.say("## The node's CPU\n\nFrom the runs of workloads A, B and C above.");
        let mut panels = Vec::new();
        for work in ["A", "C"] {
            for (raw, on) in &rows {
                let panel = panel(raw, &Case::new(work, KEYS[0], 32), &each(&SERVERS, server_cpu));
                panels.push(Bars { title: format!("{work}, {}, {on}", KEYS[0]), ..panel });
            }
        }
        self.chart("cpu", UNIT, chart::bars(UNIT, &panels)?);
        for (raw, on) in rows {
            self.table(raw, &format!("{on}: {UNIT}"), &each(&SERVERS, server_cpu));
        }
        Ok(())
    }

    fn counts(&mut self, raw: &Raw) {
        self.say(format!(
            "## What a new client's call costs\n\nThese are counts, so they hold for any card. Each client has \
             just connected, has the default cache, and makes its calls 32 at a time. The first row loads {} \
             records, and each of the next two makes a quarter as many calls on them. The other rows have a tenth \
             of the records. \"Shared\" is {SHARERS} processes on zipfian keys. The last row is one client's \
             uniform overwrites of a half-full store whose log has wrapped. The first three columns are for \
             region format 2. Each figure is from one run.",
            thousands(raw.records)
        ));
        let [one, two] = FORMATS;
        let columns = [
            ("round trips", two, round_trips as Metric),
            ("verbs", two, verbs),
            ("bytes", two, bytes),
            ("format 1: round trips", one, round_trips),
            ("verbs", one, verbs),
            ("bytes", one, bytes),
        ];
        self.table(raw, "for each call", &columns);
    }

    fn driver_cost(&mut self, raw: &Raw) {
        let headings = ["", "`null`, nanoseconds", "FarKV ÷ floor, with that time taken from both"];
        let mut table = Table::new(headings);
        for case in cases(raw, &[NULL]) {
            let time = |subject| Figure::of(raw, subject, case, nanoseconds);
            let net = |subject| time(subject)?.with(&time(NULL)?, |all, driver| all - driver);
            let cells = [time(NULL), net(FLOOR).zip(net(FARKV)).and_then(|(a, b)| a.over(&b))];
            let [null, ratio] = cells.map(|it| it.map(|it| it.to_string()).unwrap_or_default());
            table.row([label(case), null, ratio]);
        }
        self.say(table);
    }

    fn rdma(&mut self, raw: &Raw) {
        let (name, place) = match raw.emulated {
            true => (
                "`rdma`, emulated",
                "**The card is Soft-RoCE, so no figure here says how fast a real one is.**",
            ),
            false => ("`rdma`", "The client and the node use one card of one host."),
        };
        self.say(format!(
            "## {name}\n\n{} records. {place} The bare loop posts the verbs of a cached GET (a READ) or of a \
             cached PUT (two WRITEs and a compare-and-swap), always at uniform addresses, and looks at no result. \
             It uses FarKV's wrapper of libibverbs, so that wrapper's cost is on both sides of the ratio. \
             FarKV's figures include the driver.",
            thousands(raw.records)
        ));
        let rates = each(&[FARKV, BARE], |run| Some(rate(run)? * 1e3));
        let micros: Metric = |run| Some(nanoseconds(run)? / 1e3);
        let more = [("FarKV, µs an operation", FARKV, micros), ROUND_TRIPS];
        self.table(raw, "thousand operations a second", &[&rates[..], &more].concat());
        self.table(raw, PERFTEST, &[("typical µs", PERFTEST, |run| count(run, "typical_us"))]);
        self.say(
            "Values of 32 MiB go to and from registered memory, with their checksums. They are set \
             against `ib_read_bw` and `ib_write_bw` with messages of 1 MiB.",
        );
        self.bandwidth(raw, [LARGE, BANDWIDTH]);
        self.operations(raw, name);
    }

    fn bandwidth(&mut self, raw: &Raw, subjects: [&str; 2]) {
        let columns = each(&subjects, |run| Some(rate(run)? * large::VALUE_BYTES as f64));
        self.say(figures(raw, "MB a second", |case| case.work.clone(), &columns));
    }

    fn operations(&mut self, raw: &Raw, transport: &str) {
        let writers = cases(raw, &[ONE_KEY]).first().map_or(0, |case| case.level);
        self.say(format!(
            "## Round trips on {transport}\n\nMeans of what the client counted, one call at a time. \
             The cached client wrote each key itself, and the other has its cache off. The index is nearly \
             full, so the inserts pay for more than their share of page splits. The [target](#targets) for PUTs \
             of one key is measured with {writers} processes."
        ));
        let more =
            [("verbs, cached", CACHED, verbs as Metric), ("verbs, not cached", UNCACHED, verbs)];
        self.table(
            raw,
            "operation",
            &[&each(&[CACHED, UNCACHED], round_trips)[..], &more].concat(),
        );
    }

    fn memory(&mut self, raw: &Raw) {
        self.say(format!(
            "## Memory\n\n{} records, measured once. FarKV's figure is its live records and index, \
             without the free room that cleaning needs. Valkey's is `used_memory`.",
            thousands(raw.records)
        ));
        let per_record =
            each(&[FARKV, VALKEY], |run| Some(count(run, "bytes")? / count(run, "records")?));
        self.say(figures(raw, "", |_| "bytes a record".into(), &per_record));
        self.say(
            "The address cache stores no keys. Its memory is the resident size of a client with a full cache, \
             less that of a client with none. The number of entries is worked out from the round trips saved.",
        );
        let columns: [Column; 4] = [
            ("setting, bytes", CACHE, |run| count(run, "setting_bytes")),
            ("resident bytes", CACHE, |run| count(run, "bytes")),
            ("entries", CACHE, |run| count(run, "entries")),
            ("bytes an entry", CACHE, bytes_an_entry),
        ];
        self.say(figures(raw, "", |_| CACHE.into(), &columns));
    }

    fn latency(&mut self, raw: &Raw) -> Result<()> {
        self.say(
            "## Latency against offered load\n\nThe store grows throughout, and its log has wrapped: \
             50% reads, 48% updates and 2% inserts, of uniform keys. A batch takes the calls that are \
             due. Latency counts from when a call was due, so a stall counts against all that it delays.",
        );
        let offered: Metric = |run| Some(count(run, "offered_a_second")? / 1e6);
        let percentiles: [(_, Metric); 3] = [
            ("p50", |run| count(run, "p50_us")),
            ("p99", |run| count(run, "p99_us")),
            ("p99.9", |run| count(run, "p99.9_us")),
        ];
        let panels = ["shm", "tcp"].map(|on| {
            let place = |case: &Case| Some(Figure::of(raw, on, case, offered)?.median());
            let lines = percentiles.map(|(name, metric)| line(raw, (name, on, metric), place));
            Lines { title: on.into(), lines: lines.into() }
        });
        let x = Axis { name: "offered, million operations a second", is_logarithmic: false };
        let y = Axis { name: "microseconds", is_logarithmic: true };
        self.chart("latency", "latency against offered load", chart::lines(x, y, &panels)?);
        for on in ["shm", "tcp"] {
            let mut columns = vec![("done, million a second", on, rate as Metric)];
            columns.extend(percentiles.map(|(name, metric)| (name, on, metric)));
            columns.push(("segments cleaned in a run", on, CLEANED));
            columns.push(("records", on, |run| count(run, "records")));
            let corner = format!("`{on}`, microseconds");
            self.say(figures(
                raw,
                &corner,
                |case| format!("{}% of its peak", case.level),
                &columns,
            ));
        }
        Ok(())
    }

    fn cluster(&mut self, raw: &Raw) -> Result<()> {
        self.say(format!(
            "## Replicas\n\nThree nodes on `tcp`, {} records and warm caches, beside one node that is in no \
             cluster and one that is a whole cluster. All the nodes and the client share this machine's cores, so these show the cost of a \
             replica and not the gain from more machines.",
            thousands(raw.records)
        ));
        let subjects = [&[ONE_NODE, ONE_MEMBER][..], &REPLICAS].concat();
        self.compare(Row::Cluster, raw, &each(&subjects, rate))?;
        self.table(raw, "round trips", &each(&subjects, round_trips));

        let place = |case: &Case| Some((case.level as f64 + 0.5) * cluster::TICK.as_secs_f64());
        let (name, points) = line(raw, ("workload A, 2 replicas", FAILOVER, rate), place);
        let silent = points.iter().filter(|it| it.1.median() == 0.0).count() as u32;
        self.say(format!(
            "Below, one of the three is killed after {:?}. In the median run no batch is answered for {:?}, \
             since each has keys on that node. Service then goes on while the lost copies are made again.",
            cluster::TICK * cluster::KILLED_AT as u32,
            cluster::TICK * silent
        ));
        let [x, y] = ["seconds", RATE].map(|name| Axis { name, is_logarithmic: false });
        let panel = Lines { title: "A failover".into(), lines: vec![(name, points)] };
        self.chart("failover", "throughput across a failover", chart::lines(x, y, &[panel])?);
        Ok(())
    }

    fn sizes(&mut self, raw: &Raw) -> Result<()> {
        self.say(
            "## Throughput against the size of values\n\nOn `shm`, in batches, with uniform keys, in a \
             half-full store whose log has wrapped. DashMap checks nothing, and overwrites in place.",
        );
        let panels = ["GET", "PUT"].map(|work| {
            let place = |case: &Case| (case.work == work).then_some(case.level as f64);
            let lines = each(&[FARKV, DASHMAP], rate).into_iter().map(|it| line(raw, it, place));
            Lines { title: work.into(), lines: lines.collect() }
        });
        let [x, y] = ["bytes in a value", RATE].map(|name| Axis { name, is_logarithmic: true });
        self.chart("sizes", "throughput against the size of values", chart::lines(x, y, &panels)?);
        let records = ("records", FULLNESS, (|run| count(run, "records")) as Metric);
        let columns = [&each(&[FARKV, DASHMAP], rate)[..], &[records]].concat();
        let label = |case: &Case| format!("{}, {} bytes", case.work, thousands(case.level));
        self.say(figures(raw, RATE, label, &columns));
        Ok(())
    }

    fn fullness(&mut self, raw: &Raw) -> Result<()> {
        let columns =
            [("by the clock", FARKV, rate as Metric), ("cleaner counted", FARKV, rate_on_one_core)];
        let panels = KEYS.map(|keys| {
            let full = |case: &Case| Figure::of(raw, FULLNESS, case, percent_full);
            let place =
                |case: &Case| full(case).filter(|_| case.keys == keys).map(|it| it.median());
            Lines {
                title: format!("PUT, {keys}"),
                lines: columns.map(|it| line(raw, it, place)).into(),
            }
        });
        let [x, y] =
            ["% of the region live", RATE].map(|name| Axis { name, is_logarithmic: false });
        self.chart("fullness", "throughput against fullness", chart::lines(x, y, &panels)?);
        self.table(
            raw,
            RATE,
            &[&[(x.name, FULLNESS, percent_full as Metric)], &columns[..]].concat(),
        );
        Ok(())
    }

    /// A chart and a table of throughput.
    fn compare(&mut self, row: Row, raw: &Raw, columns: &[Column]) -> Result<()> {
        let panels = cases(raw, &[columns[0].1]).into_iter().map(|case| panel(raw, case, columns));
        self.chart(&row.to_string(), RATE, chart::bars(RATE, &panels.collect::<Vec<_>>())?);
        self.table(raw, RATE, columns);
        Ok(())
    }

    fn table(&mut self, raw: &Raw, corner: &str, columns: &[Column]) {
        self.say(figures(raw, corner, label, columns));
    }

    fn chart(&mut self, name: &str, description: &str, svg: String) {
        self.say(format!("![{description}]({name}.svg)"));
        self.charts.push((format!("{name}.svg"), svg));
    }

    fn say(&mut self, paragraph: impl ToString) {
        self.text += paragraph.to_string().trim_end();
        self.text += "\n\n";
    }
}

fn panel(raw: &Raw, case: &Case, columns: &[Column]) -> Bars {
    let bar = |&(name, subject, metric): &Column| {
        Some((name.to_owned(), Figure::of(raw, subject, case, metric)?))
    };
    Bars { title: label(case), bars: columns.iter().filter_map(bar).collect() }
}

/// A column's figures, for the cases that have a place on the horizontal axis.
fn line(
    raw: &Raw,
    (name, subject, metric): Column,
    place: impl Fn(&Case) -> Option<f64>,
) -> (String, Vec<(f64, Figure)>) {
    let point = |case| Some((place(case)?, Figure::of(raw, subject, case, metric)?));
    (name.into(), cases(raw, &[subject]).into_iter().filter_map(point).collect())
}

fn thousands(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        more => format!("{},{:03}", thousands(more), number % 1000),
    }
}
