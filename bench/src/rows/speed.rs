//! The rows that compare throughput with the peers'.

use std::rc::Rc;

use anyhow::Result;

use super::{curves::note_fullness, names::*};
use crate::{
    lab::{Driver, Lab, Server, Subject},
    raw::{Case, Raw},
};

pub fn get(lab: &Lab, raw: &mut Raw) -> Result<()> {
    let peer = |db| lab.embedded(db, lab.data);
    lab.alternate(
        raw,
        &Case::all(&["GET"], &KEYS, &[1, 32]),
        &[
            (FARKV, &lab.shm(lab.data, 50)?),
            (FLOOR, &peer("floor")?),
            (PAPAYA, &peer("papaya")?),
            (DASHMAP, &peer("dashmap")?),
            (LMDB, &peer("lmdb")?),
            (NULL, &peer("null")?),
        ],
    )
}

pub fn put(lab: &Lab, raw: &mut Raw) -> Result<()> {
    let peer = |db| lab.embedded(db, lab.data);
    let (dashmap, lmdb, null) = (peer("dashmap")?, peer("lmdb")?, peer("null")?);
    // Each distribution has a steady state of its own.
    for keys in KEYS {
        let farkv = lab.shm(lab.data, 50)?.wrapped(keys)?;
        let cases = Case::all(&["PUT"], &[keys], &[1, 32]);
        lab.alternate(
            raw,
            &cases,
            &[(FARKV, &farkv), (DASHMAP, &dashmap), (LMDB, &lmdb), (NULL, &null)],
        )?;
        note_fullness(raw, &cases[0], &farkv)?;
    }
    Ok(())
}

fn workloads() -> Vec<Case> {
    Case::all(&["A", "B", "C"], &KEYS, &[32])
}

/// Valkey and memcached, loaded.
fn servers(lab: &Lab, transport: &str) -> Result<[Driver; 2]> {
    let loaded = |server| lab.client(&server, "", lab.data)?.loaded();
    Ok([loaded(lab.valkey(transport)?)?, loaded(lab.memcached(transport)?)?])
}

pub fn unix(lab: &Lab, raw: &mut Raw) -> Result<()> {
    let [valkey, memcached] = servers(lab, "unix")?;
    let farkv = lab.shm(lab.data, 50)?.wrapped("uniform")?;
    lab.alternate(raw, &workloads(), &[(FARKV, &farkv), (VALKEY, &valkey), (MEMCACHED, &memcached)])
}

pub fn tcp(lab: &Lab, raw: &mut Raw) -> Result<()> {
    let [valkey, memcached] = servers(lab, "tcp")?;
    let flags = format!("--transport tcp {}", lab.data.warm_cache());
    let node = || anyhow::Ok(lab.shm(lab.data, 50)?.server().clone());
    let warm = lab.client(&node()?, &flags, lab.data)?.once_each("PUT")?;
    // On a node of its own, or its writes would spoil the warm cache.
    let cold_node = node()?;
    let new_clients = |server: &Rc<Server>, flags, count, case: &Case| {
        let clients: Vec<_> =
            (0..count).map(|_| lab.client(server, flags, lab.data)).collect::<Result<_>>()?;
        Driver::each_does(&Vec::from_iter(&clients), &clients[0].timed(case))
    };
    let cold = |case: &Case| new_clients(&cold_node, "--transport tcp", 1, case);
    let shared = [(&cold_node, "--transport tcp"), (valkey.server(), ""), (memcached.server(), "")];
    let shared =
        shared.map(|(server, flags)| move |case: &Case| new_clients(server, flags, SHARERS, case));
    let mut subjects: Vec<(_, &dyn Subject)> =
        vec![(COLD, &cold), (FARKV, &warm), (VALKEY, &valkey), (MEMCACHED, &memcached)];
    subjects.extend(SHARED.into_iter().zip(shared.iter().map(|it| it as &dyn Subject)));
    lab.alternate(raw, &workloads(), &subjects)
}

pub fn scaling(lab: &Lab, raw: &mut Raw) -> Result<()> {
    let first = lab.shm(lab.data, 50)?.wrapped("uniform")?;
    let second = lab.client(first.server(), "--transport shm", lab.data)?;
    // So that its first run does not pay for mapping the pages.
    let second = second.warmed()?;
    let floor = lab.embedded("floor", lab.data)?;
    let loops = |threads, case: &Case| {
        Ok(floor.count(&format!("{} --threads {threads}", floor.usual(&case.doing("GET"))))?.0)
    };
    lab.alternate(
        raw,
        &Case::all(&["B"], &KEYS, &[1, 32]),
        &[
            (FARKV, &first),
            (TWO_PROCESSES, &|case: &Case| Driver::together(&[&first, &second], case)),
            (FLOOR, &|case: &Case| loops(1, case)),
            (TWO_FLOORS, &|case: &Case| loops(2, case)),
        ],
    )
}

pub fn lane(lab: &Lab, raw: &mut Raw) -> Result<()> {
    // In so roomy a node the cleaner moves few records, so the cache stays good.
    let node = lab.shm(lab.data, 25)?.server().clone();
    let flags = format!("--transport shm --as-card {}", lab.data.warm_cache());
    let farkv = lab.client(&node, &flags, lab.data)?.once_each("PUT")?;
    let dashmap = lab.embedded("dashmap", lab.data)?;
    let get = |case: &Case| Ok(dashmap.count(&dashmap.usual(&case.doing("GET")))?.0);
    for work in ["GET", "PUT"] {
        let cases = Case::all(&[work], &KEYS, &[1, 32]);
        lab.alternate(raw, &cases, &[(FARKV, &farkv), (DASHMAP_GET, &get)])?;
    }
    Ok(())
}
