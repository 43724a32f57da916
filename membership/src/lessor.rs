//! A node's half of passing leases on: it answers its clients' queries from its own reads of etcd.
//!
//! The hazard: a lease outlasts the notice that is given before the map is replaced (R4). A read of
//! etcd that finds no notice shows that the notice will begin after the read did. So every lease that
//! comes from that read ends one term after the read *began*. The node and the client share no clock,
//! so the node says how long that was after the query arrived, and the client counts from when it
//! sent the query, which is earlier.

use std::time::Duration;

use fabric::hooks::{Mistake, planted, reached};
use layouts::control::{MapNews, MapQuery};

use crate::{Map, Settings, record::Record};

/// What a node can vouch for. It has no clock or socket: times are the caller's [`now`](crate::now).
#[derive(Debug, Default)]
pub struct Lessor {
    reading: Option<Reading>,
    outage: Option<Outage>,
}

/// The node's last read of the map.
#[derive(Debug)]
struct Reading {
    map: Map,
    record: Vec<u8>,
    settings: Settings,
    began: Duration,
}

/// Why a node has no new reading to offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    /// etcd does not answer it.
    NoEtcd,
    /// It is out of its cluster, and its last map is worth nothing.
    Excluded,
}

/// One client's connection, as the node sees it.
#[derive(Debug, Default)]
pub struct Asker {
    /// The query that waits, and when it arrived.
    query: Option<(MapQuery, Duration)>,
    /// When the last reading that it was told of began.
    told: Option<Duration>,
}

impl Asker {
    /// Takes a query that has arrived by now, in place of any that waits.
    pub fn ask(&mut self, query: MapQuery, now: Duration) {
        self.query = Some((query, now));
    }
}

impl Lessor {
    /// Takes the map that a linearizable read gave, and the time just before that read.
    pub fn confirm(&mut self, map: &Map, settings: Settings, began: Duration) {
        self.outage = None;
        match &mut self.reading {
            Some(last) if last.map == *map => last.began = began,
            other => {
                *other =
                    Some(Reading { map: map.clone(), record: map.to_record(), settings, began })
            }
        }
    }

    /// Says whether the node can read the map just now. Returns whether that is news.
    pub fn set_outage(&mut self, outage: Option<Outage>) -> bool {
        std::mem::replace(&mut self.outage, outage) != outage
    }

    /// When to read the map again, if a query waits. However many do, that is three times a term.
    pub fn next_reading(&self) -> Duration {
        self.reading.as_ref().map_or(Duration::ZERO, |it| it.began + it.map.renewal_pause())
    }

    /// If a query waits, when it is answered even with no new reading.
    pub fn deadline(&self, asker: &Asker) -> Option<Duration> {
        let longest = self.reading.as_ref().map_or(Duration::ZERO, |it| it.map.term() / 2);
        asker.query.map(|(_, arrived)| arrived + longest)
    }

    /// The answer to a client's query, if one is due.
    pub fn answer(&self, asker: &mut Asker, now: Duration) -> Option<MapNews> {
        let (query, arrived) = asker.query?;
        let reading = self.reading.as_ref().filter(|it| it.map.seed == query.seed);
        let Some(reading) = reading.filter(|_| self.outage != Some(Outage::Excluded)) else {
            asker.query = None;
            return Some(MapNews::default());
        };
        let Reading { map, record, settings, began } = reading;
        let is_current = map.number >= query.number;
        let is_confirmed = is_current && Some(*began) > asker.told && self.next_reading() > arrived;
        let lease_ends = if is_confirmed {
            asker.told = Some(*began);
            map.lease()
                .map(|it| it + if planted(Mistake::OverlongLease) { now + it } else { *began })
        } else if self.outage.is_none() && Some(now) < self.deadline(asker) {
            return None;
        } else {
            reached("a node could not confirm the map for a client");
            let goes_on = settings.serves_without_etcd || planted(Mistake::LeaseWithoutEtcd);
            (goes_on && is_current).then(|| now + map.term())
        };
        asker.query = None;
        // The margin of a notice allows for only so much drift between the two clocks.
        let lease = lease_ends.map(|it| it.saturating_sub(arrived).min(2 * map.term()));
        Some(MapNews {
            is_confirmed,
            record: (map.number > query.number).then(|| record.clone()),
            lease_micros: lease.map(|it| it.as_micros() as u64),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUERY: MapQuery = MapQuery { seed: 7, number: 5 };

    fn at(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    fn map(number: u64) -> Map {
        Map::new(number, 2, 4, 7, Map::LEASE)
    }

    fn summary(news: Option<MapNews>) -> Option<(bool, bool, Option<u64>)> {
        news.map(|it| (it.is_confirmed, it.record.is_some(), it.lease_micros.map(|it| it / 1000)))
    }

    #[test]
    fn a_lease_ends_a_term_after_its_reading_began_and_each_reading_is_told_once() {
        let (mut lessor, mut asker) = (Lessor::default(), Asker::default());
        lessor.confirm(&map(5), Settings::default(), at(1000));
        asker.ask(QUERY, at(1100));
        assert_eq!(summary(lessor.answer(&mut asker, at(1110))), Some((true, false, Some(650))));
        asker.ask(QUERY, at(1120));
        assert_eq!((lessor.answer(&mut asker, at(1130)), lessor.next_reading()), (None, at(1250)));
        lessor.confirm(&map(6), Settings::default(), at(1250));
        assert_eq!(summary(lessor.answer(&mut asker, at(1260))), Some((true, true, Some(880))));
        asker.ask(MapQuery { number: 6, ..QUERY }, at(1270));
        lessor.confirm(&Map { has_notice: true, ..map(6) }, Settings::default(), at(1300));
        assert_eq!(summary(lessor.answer(&mut asker, at(1310))), Some((true, false, None)));
    }

    #[test]
    fn only_a_cluster_that_was_made_so_gives_leases_without_etcd_and_only_on_its_own_map() {
        for serves_without_etcd in [false, true] {
            let (mut lessor, mut asker) = (Lessor::default(), Asker::default());
            lessor.confirm(&map(5), Settings { serves_without_etcd, ..Settings::default() }, at(0));
            asker.ask(QUERY, at(5000));
            assert_eq!(lessor.answer(&mut asker, at(5374)), None);
            let lease = serves_without_etcd.then_some(1125);
            assert_eq!(summary(lessor.answer(&mut asker, at(5375))), Some((false, false, lease)));
            for (query, outage) in [
                (MapQuery { seed: 8, ..QUERY }, Outage::NoEtcd),
                (MapQuery { number: 6, ..QUERY }, Outage::NoEtcd),
                (QUERY, Outage::Excluded),
            ] {
                lessor.set_outage(Some(outage));
                asker.ask(query, at(6000));
                assert_eq!(lessor.answer(&mut asker, at(6000)), Some(MapNews::default()));
            }
        }
    }
}
