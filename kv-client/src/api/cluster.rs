//! The calls on a whole store, as a cluster carries them out: node by node.

use fabric::interrupt;
use layouts::index::KeyHash;
use membership::{Location, Registry};

use super::{CheckReport, Stats};
use crate::{
    Call, Client, Damage, Error, Options, Replies,
    cluster::{
        ClusterClient,
        protocol::{Role, compare, insist},
    },
    protocol::{
        engine::WINDOW,
        inspect::{Audit, Depth, Export, audit_page},
        op::Outcome,
    },
    runtime::{Figures, LaneWorker, block_on},
    types::Kind,
};

pub fn check_ready(location: &Location, options: &Options) -> Result<(), Error> {
    let mut registry = Registry::new(location, &options.etcd, options.timeout)?;
    let (_, map) = interrupt::abandonable(move || registry.map()).map_err(Error::not_applied)??;
    match map.placements.iter().filter(|it| it.members == 0 || map.is_lost(it)).count() {
        0 => Ok(()),
        count => Err(Error::not_applied(format_args!(
            "{count} of {} partitions have no node that is up",
            map.placements.len()
        ))),
    }
}

impl Client {
    /// A client of each node alone. No change of map disturbs it, and it can only read.
    fn each_node(&self) -> impl Iterator<Item = Result<(String, Self), Error>> {
        let options =
            self.route.dialler().options.clone().lanes(1).cache_bytes(0).timeout(self.timeout);
        self.route
            .addresses()
            .into_iter()
            .map(move |it| Ok((it.clone(), Self::connect_with(&it, options.clone())?)))
    }

    pub(super) fn stats_of_cluster(&self, cluster: &ClusterClient) -> Result<Stats, Error> {
        let (map, mut nodes) = (cluster.map(), Vec::new());
        let transport = &mut cluster.for_call(self.timeout);
        for node in map.nodes.iter().filter(|it| it.is_up) {
            let (mut audit, mut cursor) = (Audit::default(), Some(KeyHash(0)));
            while let Some(hash) = cursor {
                let count = async |it: &mut LaneWorker| {
                    audit_page(it, hash, Depth::Count, &mut audit).await
                };
                cursor = block_on(insist(transport, (&map, node.id), count))?;
            }
            let figures = block_on(insist(transport, (&map, node.id), Figures::ask))?;
            nodes.push((audit, figures.map_or_else(|| self.old_figures(&node.address), Ok)?));
        }
        let mut sum = Stats::of(map.evicts(), &nodes);
        let served = || map.placements.iter().filter(|it| !map.is_lost(it));
        let copies = served().map(|it| u64::from(it.members)).sum::<u64>().max(1);
        sum.keys = (u128::from(sum.keys) * served().count() as u128 / u128::from(copies)) as u64;
        Ok(sum)
    }

    pub(super) fn check_cluster(&self, cluster: &ClusterClient) -> Result<CheckReport, Error> {
        let (map, mut report) =
            (cluster.map(), CheckReport { unfinished: Some(0), ..CheckReport::default() });
        for node in self.each_node() {
            let (address, client) = node?;
            let own = client.check()?;
            report.faults += own.faults - own.damage.len() as u64;
            own.damage
                .into_iter()
                .for_each(|it| report.note(Damage::OnNode(address.clone(), it.into())));
        }
        let mut failure = None;
        for node in map.nodes.iter().filter(|it| it.is_up) {
            let visit = |key, role, outcome| {
                let is_head = role == Role::Head;
                report.keys += u64::from(is_head && outcome != Outcome::Missing);
                match outcome {
                    Outcome::Rejected(Some(_)) if is_head => report.note(Damage::Replicas(key)),
                    Outcome::Rejected(_) => report.unfinished = report.unfinished.map(|it| it + 1),
                    Outcome::Failed(Error::Corrupt(_) | Error::Full) if is_head => {
                        report.note(Damage::Replicas(key))
                    }
                    Outcome::Failed(Error::Corrupt(_) | Error::Full) => {}
                    Outcome::Failed(error) => failure = Some(error),
                    _ => {}
                }
            };
            block_on(compare(&mut cluster.for_call(self.timeout), node.id, visit))?;
        }
        match map.placements.iter().filter(|it| map.is_lost(it)).count() {
            0 => {}
            lost => report.note(Damage::LostPartitions(lost as u64)),
        }
        let changed = (cluster.map().number != map.number)
            .then(|| Error::not_applied("the cluster's map has changed"));
        failure.or(changed).map_or(Ok(report), Err)
    }

    /// Reads the small values of some keys, and leaves the rest to be read one by one.
    pub(super) fn export_keys(
        &self,
        keys: Vec<Result<Vec<u8>, Error>>,
        out: &mut Export,
    ) -> Result<(), Error> {
        let (count, mut replies) = (keys.len(), Replies::default());
        let keys: Vec<_> = keys.into_iter().flatten().collect();
        out.clear();
        out.damaged = (count - keys.len()) as u64;
        for keys in keys.chunks(WINDOW) {
            let calls: Vec<_> =
                keys.iter().map(|key| Call::new(Kind::GetPlain, key, &[])).collect();
            self.batch(&calls, &mut replies);
            for (key, result) in keys.iter().zip(&replies.results) {
                match &result.outcome {
                    Outcome::Value(range, _, expiry) => {
                        out.add(key, &replies.values[range.clone()], *expiry)
                    }
                    Outcome::Missing => {}
                    Outcome::Failed(Error::Corrupt(_)) => out.damaged += 1,
                    Outcome::Failed(error) => return Err(error.clone()),
                    _ => out.unread.push(key.clone()),
                }
            }
        }
        Ok(())
    }
}
