//! One cluster's keys in etcd, under `/farkv/NAME/`: `map`, `settings`, and `nodes/ADDRESS` under a
//! lease.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    Credentials, Error, Location, MOST_REPLICAS, Map, NodeId, Registration, Watch,
    etcd::{Etcd, decode, encode, number},
    record::Record,
};

/// Which write of the map a reader saw.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Revision(i64);

/// What a node's registration lasts as long as.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    id: i64,
    /// How long it lasts without a renewal. etcd may grant longer than was asked.
    pub life: Duration,
}

/// What is chosen when a cluster is made, beside its replicas. It has a record of its own, since a node
/// of release 0.1 would leave it out of the next map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// The cluster evicts, and a node that cannot reach etcd still gives leases on its last map.
    pub serves_without_etcd: bool,
    /// See [`Map::has_hash_tags`]. It is stored with the map, so that release 0.1 cannot overlook it.
    #[serde(skip)]
    pub has_hash_tags: bool,
}

/// Reads and changes a cluster's records. Every read is linearizable.
#[derive(Debug)]
pub struct Registry {
    etcd: Etcd,
    location: Location,
}

fn seal(value: &impl Record) -> String {
    encode(value.to_record())
}

fn open<T: Record>(pair: &Value) -> Option<T> {
    T::from_record(&decode(&pair["value"]))
}

impl Registry {
    /// Reads the credentials, but asks etcd nothing yet. `timeout` is for each request to each endpoint.
    pub fn new(
        location: &Location,
        credentials: &Credentials,
        timeout: Duration,
    ) -> Result<Self, Error> {
        Ok(Self { etcd: Etcd::new(location, credentials, timeout)?, location: location.clone() })
    }

    /// Changes that timeout.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.etcd.timeout = timeout;
    }

    fn key(&self, rest: &str) -> String {
        encode(format!("/farkv/{}/{rest}", self.location.name))
    }

    /// The map, unless it is still at the revision that the caller has.
    pub fn map_since(&mut self, known: Revision) -> Result<Option<(Revision, Map)>, Error> {
        // The count is of the keys that there are, whatever the filter leaves.
        let request = json!({ "key": self.key("map"), "min_mod_revision": known.0 + 1 });
        let answer = self.etcd.call("kv/range", &request)?;
        let (name, pair) = (&self.location.name, &answer["kvs"][0]);
        if number(&answer["count"]) == 0 {
            return Err(Error::Refused(format!(
                "etcd has no cluster {name:?}; make it with `kv cluster create`"
            )));
        } else if number(&answer["header"]["revision"]) < known.0 {
            return self.map_since(Revision::default());
        } else if pair.is_null() {
            return Ok(None);
        }
        let map = open(pair).filter(Map::is_sound).ok_or_else(|| {
            Error::Incompatible(format!(
                "the map of {name:?} in etcd is damaged, or of a newer release"
            ))
        })?;
        Ok(Some((Revision(number(&pair["mod_revision"])), map)))
    }

    /// The map.
    pub fn map(&mut self) -> Result<(Revision, Map), Error> {
        let map = self.map_since(Revision::default())?;
        map.ok_or_else(|| Error::Unreachable("it left the map out of its answer".into()))
    }

    /// Replaces the map if it is still at a revision. Says whether it was.
    pub fn publish(&mut self, old: Revision, map: &Map) -> Result<bool, Error> {
        self.put_at(old, [self.map_put(map)])
    }

    /// Registers a node and publishes the map that its [entry](crate::Entry) has, both or neither,
    /// if the map is still at a revision. Says whether it was.
    pub fn enter(
        &mut self,
        old: Revision,
        map: Option<&Map>,
        node: &Registration,
        lease: Lease,
    ) -> Result<bool, Error> {
        let map = map.map(|it| self.map_put(it));
        self.put_at(old, map.into_iter().chain([self.registration_put(node, lease)]))
    }

    fn map_put(&self, map: &Map) -> Value {
        json!({ "key": self.key("map"), "value": seal(map) })
    }

    fn registration_put(&self, node: &Registration, lease: Lease) -> Value {
        let key = self.key(&format!("nodes/{}", node.address));
        json!({ "key": key, "value": seal(node), "lease": lease.id.to_string() })
    }

    /// One transaction, on the condition that the map is at a revision.
    fn put_at(
        &mut self,
        old: Revision,
        puts: impl IntoIterator<Item = Value>,
    ) -> Result<bool, Error> {
        let key = self.key("map");
        let request = json!({
            "compare": [{ "key": key, "target": "MOD", "result": "EQUAL", "mod_revision": old.0 }],
            "success": Vec::from_iter(puts.into_iter().map(|it| json!({ "request_put": it }))),
        });
        Ok(self.etcd.call("kv/txn", &request)?["succeeded"] == true)
    }

    /// Makes the cluster with the default settings, as [`Self::create_with`] does.
    pub fn create(&mut self, replicas: u8) -> Result<bool, Error> {
        self.create_with(replicas, Settings::default())
    }

    /// Makes the cluster, unless it is there with the same choices. Says whether it did.
    pub fn create_with(&mut self, replicas: u8, settings: Settings) -> Result<bool, Error> {
        if !(1..=MOST_REPLICAS).contains(&replicas) {
            return Err(Error::Setting(format!(
                "a cluster has 1 to {MOST_REPLICAS} replicas, not {replicas}"
            )));
        }
        // Nodes that knew an earlier cluster of this name take only a higher number.
        let first = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let seed = getrandom::u64().map_err(|why| Error::Setting(why.to_string()))?;
        let mut map = Map::new(first.max(1), replicas, Map::PARTITIONS, seed, Map::LEASE);
        // Nodes that refuse when full then stay out, whatever their release.
        map.evicts = settings.serves_without_etcd.then_some(true);
        map.has_hash_tags = settings.has_hash_tags;
        let chosen = (settings.serves_without_etcd)
            .then(|| json!({ "key": self.key("settings"), "value": seal(&(seed, settings)) }));
        if self.put_at(Revision::default(), chosen.into_iter().chain([self.map_put(&map)]))? {
            return Ok(true);
        }
        let map = self.map()?.1;
        let flag = |is_set, name| format!("{} {name}", if is_set { "with" } else { "without" });
        let difference = match self.settings(&map)? {
            _ if map.replicas != replicas => format!("with --replicas {}", map.replicas),
            own if own == settings => return Ok(false),
            own if own.has_hash_tags != settings.has_hash_tags => {
                flag(own.has_hash_tags, "--hash-tags")
            }
            own => flag(own.serves_without_etcd, "--serve-without-etcd"),
        };
        let name = &self.location.name;
        Err(Error::Refused(format!("the cluster {name:?} is there already, {difference}")))
    }

    /// The settings of the cluster that has this map.
    pub fn settings(&mut self, map: &Map) -> Result<Settings, Error> {
        let of_map = Settings { has_hash_tags: map.has_hash_tags, ..Settings::default() };
        if !map.evicts() {
            return Ok(of_map);
        }
        let answer = match self.etcd.call("kv/range", &json!({ "key": self.key("settings") })) {
            // A role that was made for release 0.1 may allow only the map and the nodes.
            Err(Error::Denied(why)) if why.contains("permission denied") => Value::Null,
            result => result?,
        };
        // The seed tells them from those that an earlier cluster of this name has left behind.
        let stored = open::<(u64, Settings)>(&answer["kvs"][0]).filter(|it| it.0 == map.seed);
        Ok(Settings {
            serves_without_etcd: stored.is_some_and(|it| it.1.serves_without_etcd),
            ..of_map
        })
    }

    /// Does [`Map::drain`] to the current map.
    pub fn drain(&mut self, node: &str, discard: bool) -> Result<NodeId, Error> {
        self.change_map(|map| map.drain(node, discard))
    }

    /// Does [`Map::undrain`] to the current map.
    pub fn undrain(&mut self, node: &str) -> Result<NodeId, Error> {
        self.change_map(|map| map.undrain(node))
    }

    fn change_map<T>(&mut self, change: impl Fn(&mut Map) -> Result<T, Error>) -> Result<T, Error> {
        loop {
            let (revision, mut map) = self.map()?;
            let output = change(&mut map)?;
            if self.publish(revision, &map)? {
                return Ok(output);
            }
        }
    }

    /// Watches all of the cluster's keys, at the endpoint that answered last. `ring` is called
    /// whenever the watch has something to tell.
    pub fn watch(&self, ring: impl Fn() + Send + 'static) -> Watch {
        let end = encode(format!("/farkv/{}0", self.location.name));
        let request = json!({ "create_request": { "key": self.key(""), "range_end": end } });
        Watch::start(&self.etcd, request, ring)
    }

    /// Whether requests still go to a watch's endpoint. If not, that endpoint has failed one.
    pub fn trusts(&self, watch: &Watch) -> bool {
        self.etcd.url() == watch.url()
    }

    /// The nodes that are up, by address.
    pub fn registrations(&mut self) -> Result<Vec<Registration>, Error> {
        let request = json!({ "key": self.key("nodes/"), "range_end": self.key("nodes0") });
        let answer = self.etcd.call("kv/range", &request)?;
        // To pass over one would be to declare its node dead.
        let unknown = || {
            Error::Incompatible("a node's record in etcd is damaged, or of a newer release".into())
        };
        answer["kvs"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| open(it).ok_or_else(unknown))
            .collect()
    }

    /// A lease that ends unless it is renewed within this time, or etcd's least if that is longer.
    pub fn grant(&mut self, life: Duration) -> Result<Lease, Error> {
        let answer =
            self.etcd.call("lease/grant", &json!({ "TTL": life.as_millis().div_ceil(1000) }))?;
        match u64::try_from(number(&answer["TTL"])) {
            Ok(seconds @ 1..) => {
                Ok(Lease { id: number(&answer["ID"]), life: Duration::from_secs(seconds) })
            }
            _ => Err(Error::Unreachable("it left the lease's time out of its answer".into())),
        }
    }

    /// Says whether the lease was still there.
    pub fn renew(&mut self, lease: Lease) -> Result<bool, Error> {
        let answer = self.etcd.call("lease/keepalive", &json!({ "ID": lease.id.to_string() }))?;
        Ok(number(&answer["TTL"]) > 0)
    }

    /// Ends a lease at once.
    pub fn revoke(&mut self, lease: Lease) -> Result<(), Error> {
        self.etcd.call("lease/revoke", &json!({ "ID": lease.id.to_string() })).map(drop)
    }

    /// Says that a node is up, in place of any other at its address.
    pub fn register(&mut self, node: &Registration, lease: Lease) -> Result<(), Error> {
        let put = self.registration_put(node, lease);
        self.etcd.call("kv/put", &put).map(drop)
    }

    /// Says that no node is up at an address.
    pub fn unregister(&mut self, address: &str) -> Result<(), Error> {
        let key = self.key(&format!("nodes/{address}"));
        self.etcd.call("kv/deleterange", &json!({ "key": key })).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{NodeInfo, Placement, Progress, Stage, rendezvous::Ranking};

    fn map() -> Map {
        let node = |id: u64| NodeInfo {
            id: NodeId(id),
            address: format!("n{id}:1"),
            bytes: 50 * id,
            is_up: true,
            is_draining: false,
            is_discarded: id == 3,
        };
        let placement =
            |stage| Placement { holders: [2, 0].into_iter().collect(), members: 1, stage };
        Map {
            evicts: Some(true),
            nodes: [1, 2, 3].map(node).into(),
            placements: [Stage::Changed, Stage::Copied, Stage::Settled].map(placement).into(),
            ..Map::new(9, 2, 3, 77, Map::LEASE)
        }
    }

    /// A later release may append to a record.
    fn pins<T: Record + PartialEq + std::fmt::Debug>(record: T, text: &str) {
        assert_eq!(seal(&record), text);
        let longer = encode([decode(&text.into()), vec![7]].concat());
        assert_eq!(open(&json!({ "value": longer })), Some(record));
    }

    #[test]
    fn the_records_of_format_1_keep_their_bytes() {
        pins(
            map(),
            "AQkCTbDjLQABAQADAQRuMToxMgEAAAIEbjI6MWQBAAADBG4zOjGWAQEAAQMCAgABAAICAAEBAgIAAQI=",
        );
        pins((77u64, Settings { serves_without_etcd: true, has_hash_tags: false }), "AU0B");
        let progress = [
            Progress::Done,
            Progress::Stuck(vec![5]),
            Progress::Crowded,
            Progress::Failed("x".into()),
        ];
        for (progress, text) in progress.into_iter().zip([
            "AQEEbjE6MTIBAQkA",
            "AQEEbjE6MTIBAQkBAQU=",
            "AQEEbjE6MTIBAQkC",
            "AQEEbjE6MTIBAQkDAXg=",
        ]) {
            let (address, progress) = ("n1:1".into(), Some((9, progress)));
            pins(Registration { id: NodeId(1), address, bytes: 50, evicts: true, progress }, text);
        }
    }

    #[test]
    fn a_map_with_hash_tags_has_format_2_and_places_a_key_by_its_first_tag() {
        let map = Map { has_hash_tags: true, ..map() };
        pins(
            map.clone(),
            "AgkCTbDjLQABAQADAQRuMToxMgEAAAIEbjI6MWQBAAADBG4zOjGWAQEAAQMCAgABAAICAAEBAgIAAQI=",
        );
        let map = Map { placements: vec![Placement::default(); Map::PARTITIONS], ..map };
        let plain = Map { has_hash_tags: false, ..map.clone() };
        let cases = [
            ("{a}", "a"),
            ("x{a}y{b}", "a"),
            ("}{a}", "a"),
            ("x{{a}}", "{a"),
            ("x{}{a}", "x{}{a}"),
            ("x{a", "x{a"),
        ];
        for (key, hashed) in cases {
            assert_eq!(map.partition(key.as_bytes()), plain.partition(hashed.as_bytes()), "{key}");
        }
        assert_ne!(plain.partition(b"{a}"), plain.partition(b"a"));
    }

    #[test]
    fn format_1_places_keys_and_partitions_as_it_always_has() {
        let map = Map { placements: vec![Placement::default(); Map::PARTITIONS], ..map() };
        let partitions = [&b"a"[..], b"greeting", &[0; 300]].map(|key| map.partition(key));
        let ranks = [0, 1, 2, 8191].map(|it| Ranking::new(&map).of(it));
        assert_eq!(
            format!("{partitions:?} {ranks:?}"),
            "[7513, 4715, 6481] [[2, 1, 0], [1, 2, 0], [1, 0, 2], [1, 2, 0]]"
        );
    }
}
