//! Round trips as the client counts them: of each operation, and of PUTs that race for one key.

use std::rc::Rc;

use anyhow::{Result, anyhow, ensure};
use kv_client::{Call, Client, Options, Replies, Reply, Transport};

use super::names::*;
use crate::{
    lab::{Data, Driver, Lab, Server},
    raw::{Case, Raw, run},
};

pub const GET: &str = "`get`";
pub const PUT: &str = "`put`";
const WRITERS: usize = 4;

pub fn tcp(lab: &Lab, raw: &mut Raw) -> Result<()> {
    let data = lab.data.part(40);
    raw.records = data.records;
    measure(lab, raw, &lab.shm(data, 10)?.server().clone(), Transport::Tcp)
}

/// `node` is loaded already, so that its index is as full as usual.
pub fn measure(lab: &Lab, raw: &mut Raw, node: &Rc<Server>, transport: Transport) -> Result<()> {
    let options = Options::default().transport(transport);
    for (subject, options) in [(CACHED, options.clone()), (UNCACHED, options.cache_bytes(0))] {
        let client = Client::connect_with(&node.address, options)?;
        let keys = if lab.arguments.quick { 50 } else { 500 };
        operations(raw, subject, &client, keys)?;
    }

    let (flags, one_key) = (format!("--transport {transport}"), Data { records: 1, ..lab.data });
    let writers: Vec<_> =
        (0..WRITERS).map(|_| lab.client(node, &flags, one_key)?.warmed()).collect::<Result<_>>()?;
    let writers: Vec<_> = writers.iter().collect();
    let race = |case: &Case| Driver::together(&writers, case);
    lab.alternate(raw, &[Case::new("PUT", "uniform", 1).at(WRITERS as u64)], &[(ONE_KEY, &race)])
}

/// Takes some keys through their lives, a call at a time, and adds up each operation's cost.
fn operations(raw: &mut Raw, subject: &str, client: &Client, keys: u32) -> Result<()> {
    let (mut totals, mut replies) = (Vec::<(&str, fabric::Cost)>::new(), Replies::default());
    for number in 0..keys {
        let [key, other] = ["a", "b"].map(|name| format!("{subject}:{name}{number}").into_bytes());
        let mut call = |work, call: Call, takes_effect: bool| {
            client.batch(&[call], &mut replies);
            let reply = replies.get(0).map_err(|error| anyhow!("{work}: {error}"))?;
            let was_refused = matches!(reply, Reply::Missing | Reply::Rejected { .. });
            ensure!(was_refused != takes_effect, "{work} came to {reply:?}");
            match totals.iter_mut().find(|total| total.0 == work) {
                Some(total) => total.1 += replies.cost(0),
                None => totals.push((work, replies.cost(0))),
            }
            Ok(if let Reply::Written(version) = reply { version } else { 0.into() })
        };
        call("`get` of an absent key", Call::get(&key), false)?;
        call("`put` of a new key", Call::put(&key, b"1"), true)?;
        call(GET, Call::get(&key), true)?;
        call("`contains`", Call::contains(&key), true)?;
        let version = call(PUT, Call::put(&key, b"2"), true)?;
        call("`compare_and_swap`", Call::compare_and_swap(&key, version, b"3"), true)?;
        call("`increment`", Call::increment(&key, 1), true)?;
        call("`put_if_absent`, rejected", Call::put_if_absent(&key, b"5"), false)?;
        call("`delete`", Call::delete(&key), true)?;
        let version = call("`put_if_absent`", Call::put_if_absent(&other, b"1"), true)?;
        call("`delete_version`", Call::delete_version(&other, version), true)?;
    }
    for (work, cost) in totals {
        let figures = [
            ("operations", keys.into()),
            ("round_trips", cost.round_trips as f64),
            ("verbs", cost.verbs as f64),
        ];
        raw.add(subject, &Case::new(work, "", 0), run(figures));
    }
    Ok(())
}
