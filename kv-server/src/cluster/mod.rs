//! A node's part in its cluster, all of it off the data path.
//!
//! One thread keeps the node registered in etcd, and publishes the next map whenever one is due.
//! Another passes the map on to clients. A third goes through the node's keys under each new map,
//! as a client like any other.

mod agent;
mod followers;
mod lookout;
mod pass;
mod probes;
mod publisher;

use std::{
    io,
    net::SocketAddr,
    sync::mpsc::{self, Sender},
    thread::{self, JoinHandle},
    time::Duration,
};

use fabric::RdmaSettings;
use kv_client::Options;
use layouts::region::Lineage;
use membership::{Location, Map, NodeId, Obstacle, Registration, Registry};

use self::{agent::Agent, followers::Followers};
use crate::{Config, Error, runtime::Entrance};

/// All that joining needs, checked before the node has changed anything.
#[derive(Debug)]
pub struct Joining {
    pub location: Location,
    registry: Registry,
    options: Options,
    life: Duration,
    accepted: Option<NodeId>,
    max_clients: usize,
    /// The map, if etcd gave one at the start.
    first_map: Option<Map>,
}

/// Dropping it takes the node out of etcd, so that its backups take over at once.
#[derive(Debug)]
pub struct Membership(Option<(Sender<Wake>, JoinHandle<()>)>);

/// What ends the agent's pause.
#[derive(Debug)]
enum Wake {
    /// Its watch has something to tell, or a client waits for a lease.
    Look,
    Stop,
}

/// A node that knows its store and its address, and has yet to answer any client.
pub struct Applicant(Agent);

/// What the cluster's thread tells the node.
pub enum News {
    /// The cluster has a map of this number.
    Map(u64),
    /// Whether the node is a serving member, or why not.
    Membership(Result<(), String>),
}

type Recorder = Box<dyn Fn(&Lineage) -> Result<(), Error> + Send>;

/// How the cluster's thread reaches the rest of its node.
pub struct Local {
    pub tell: Box<dyn Fn(News) + Send>,
    /// Saves a lineage in the region's file, if there is one.
    pub recorder: Recorder,
    /// Why the node cannot serve, if it cannot. It stays out of its cluster for that long.
    pub trouble: Box<dyn Fn() -> Option<String> + Send>,
}

impl Local {
    fn record(&self, lineage: &Lineage) -> Result<(), membership::Error> {
        (self.recorder)(lineage).map_err(|why| membership::Error::Setting(why.to_string()))
    }
}

impl Joining {
    pub fn new(
        config: &Config,
        listen: &[SocketAddr],
        token: Option<kv_client::Token>,
    ) -> Result<Option<Self>, Error> {
        let Some((endpoints, name)) = &config.cluster else { return Ok(None) };
        if config.network.advertise.is_none() && listen.iter().any(|it| it.ip().is_unspecified()) {
            return Err(Error::Setting(
                "a node of a cluster that listens at every address needs --advertise".into(),
            ));
        }
        if config.network.tls.is_some()
            && config.tls_ca.is_none()
            && fabric::control::variable("FARKV_TLS_CA").is_none()
        {
            return Err(Error::Setting(
                "a node of a cluster is a client of the others, so with TLS it needs --tls-ca"
                    .into(),
            ));
        }
        let options = token.into_iter().fold(Options::default(), Options::token);
        let options = options.rdma(RdmaSettings {
            swaps_on_cpu: false,
            is_managed: false,
            ..config.network.rdma.clone()
        });
        let options = config.tls_ca.iter().fold(options, Options::tls_ca);
        let unusable = |error: membership::Error| Error::Setting(error.to_string());
        let (location, life) = (Location::new(endpoints, name).map_err(unusable)?, config.lease);
        // Within its life, it must be able to get past an endpoint that hangs.
        let timeout = (life / 4).max(Duration::from_millis(500));
        let mut registry = Registry::new(&location, &config.etcd, timeout).map_err(unusable)?;
        let first_map = match registry.map() {
            Err(error @ (membership::Error::Denied(_) | membership::Error::Incompatible(_))) => {
                return Err(unusable(error));
            }
            result => result.ok().map(|it| it.1),
        };
        // A region that is opened again has a policy of its own, which the agent checks.
        if let Some(map) = &first_map
            && (config.evicts().is_some() || config.region.as_ref().is_none_or(|it| !it.exists()))
        {
            check_policy(map, config.evicts().unwrap_or_default()).map_err(unusable)?;
        }
        let options = options
            .etcd(config.etcd.clone())
            .timeout(life.max(Duration::from_secs(30)))
            .cache_bytes(0);
        let accepted = config.accepted_store.map(NodeId);
        let max_clients = config.network.max_clients;
        Ok(Some(Self { location, registry, options, life, accepted, max_clients, first_map }))
    }

    /// Fails if a store is another cluster's. If etcd gave no map, the agent checks when it does.
    pub fn check_store(&self, lineage: &Lineage) -> Result<(), Obstacle> {
        self.first_map.as_ref().map_or(Ok(()), |it| it.check_store(lineage))
    }

    /// `id` is new for this start.
    pub fn apply(
        mut self,
        id: u64,
        address: &str,
        shape: &layouts::Shape,
        lineage: Lineage,
    ) -> Applicant {
        let own = Registration {
            id: NodeId(id),
            address: address.to_owned(),
            bytes: shape.region_bytes,
            evicts: shape.evicts,
            progress: None,
        };
        let has_reached_etcd = self.first_map.take().is_some();
        let mut agent = Agent::new(self, own, lineage);
        if has_reached_etcd {
            // The agent tries again, and reports a failure.
            _ = agent.make_way();
        }
        Applicant(agent)
    }
}

impl Applicant {
    pub fn start(self, local: Local) -> io::Result<(Membership, Entrance)> {
        let (sender, wakes) = mpsc::channel();
        let (followers, entrance) = Followers::start(self.0.max_clients(), sender.clone())?;
        let lookout = lookout::Lookout::new(followers, sender.clone(), wakes);
        let run = move || self.0.run(&local, lookout);
        let thread = fabric::fork::spawn(thread::Builder::new().name("farkv-member".into()), run)?;
        Ok((Membership(Some((sender, thread))), entrance))
    }
}

fn check_policy(map: &Map, evicts: bool) -> Result<(), membership::Error> {
    if map.evicts.is_none_or(|it| it == evicts) {
        return Ok(());
    }
    let policy = if evicts { "refuse" } else { "evict" };
    let why = format!("the cluster's nodes have --when-full {policy}, and this one must too");
    Err(membership::Error::Setting(why))
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            _ = (sender.send(Wake::Stop), thread.join());
        }
    }
}
