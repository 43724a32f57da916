//! A node's part in its cluster, all of it off the data path.
//!
//! One thread keeps the node registered in etcd, and publishes the next map whenever one is due.
//! Another goes through the node's keys under each new map, as a client like any other.

mod pass;

use std::{
    env, io,
    net::SocketAddr,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use kv_client::Options;
use membership::{Lease, Location, Map, NodeId, Progress, Registration, Registry, Revision};

use self::pass::Pass;
use crate::{Config, Error};

/// How often it looks for a new map, and for nodes that have come or gone.
const POLL_PAUSE: Duration = Duration::from_millis(100);
/// A pass that failed is tried again after this, or after as long as it took.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const VETTING_LIMIT: Duration = Duration::from_secs(5);

/// All that joining needs, checked before the node has changed anything.
#[derive(Debug)]
pub struct Joining {
    pub location: Location,
    registry: Registry,
    options: Options,
    life: Duration,
}

/// Dropping it takes the node out of etcd, so that its backups take over at once.
#[derive(Debug)]
pub struct Membership(Option<(Sender<()>, JoinHandle<()>)>);

struct Agent {
    joining: Joining,
    own: Registration,
    /// The lease of its registration, and when that was last renewed.
    lease: Option<(Lease, Instant)>,
    /// The latest map, and when it first saw that.
    map: Option<(Revision, Map, Instant)>,
    /// What it last found to need no new map.
    at_rest: Option<(Revision, Vec<Registration>)>,
    pass: Option<Pass>,
    next_try: Instant,
    tell_node: Box<dyn Fn(u64) + Send>,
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
            && env::var_os("FARKV_TLS_CA").is_none_or(|it| it.is_empty())
        {
            return Err(Error::Setting(
                "a node of a cluster is a client of the others, so with TLS it needs --tls-ca"
                    .into(),
            ));
        }
        let options = token.into_iter().fold(Options::default(), Options::token);
        let options = config.network.rdma.device.iter().fold(options, Options::rdma_device);
        let options = config.tls_ca.iter().fold(options, Options::tls_ca);
        let unusable = |error: membership::Error| Error::Setting(error.to_string());
        let (location, life) = (Location::new(endpoints, name).map_err(unusable)?, config.lease);
        // Within its life, it must be able to get past an endpoint that hangs.
        let timeout = (life / 4).max(Duration::from_millis(500));
        let mut registry = Registry::new(&location, &config.etcd, timeout).map_err(unusable)?;
        match registry.map() {
            Err(error @ (membership::Error::Denied(_) | membership::Error::Incompatible(_))) => {
                return Err(unusable(error));
            }
            // A region that is opened again has a policy of its own, which the agent checks.
            Ok((_, map))
                if config.evicts().is_some()
                    || config.region.as_ref().is_none_or(|it| !it.exists()) =>
            {
                check_policy(&map, config.evicts().unwrap_or_default()).map_err(unusable)?;
            }
            _ => {}
        }
        let options = options
            .etcd(config.etcd.clone())
            .timeout(life.max(Duration::from_secs(30)))
            .cache_bytes(0);
        Ok(Some(Self { location, registry, options, life }))
    }

    /// `tell_node` is given the number of each map.
    pub fn start(
        self,
        id: u64,
        address: &str,
        shape: &layouts::Shape,
        tell_node: impl Fn(u64) + Send + 'static,
    ) -> io::Result<Membership> {
        let (id, address) = (NodeId(id), address.to_owned());
        let own = Registration {
            id,
            address,
            bytes: shape.region_bytes,
            evicts: shape.evicts,
            progress: None,
        };
        let (tell_node, next_try) = (Box::new(tell_node), Instant::now());
        let agent = Agent {
            joining: self,
            own,
            lease: None,
            map: None,
            at_rest: None,
            pass: None,
            next_try,
            tell_node,
        };
        let (sender, stop) = mpsc::channel();
        let run =
            move || agent.run(|| stop.recv_timeout(POLL_PAUSE) == Err(RecvTimeoutError::Timeout));
        Ok(Membership(Some((
            sender,
            thread::Builder::new().name("farkv-member".into()).spawn(run)?,
        ))))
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
        self.0.take().map(|(_, thread)| thread).map(JoinHandle::join);
    }
}

impl Agent {
    fn run(mut self, goes_on: impl Fn() -> bool) {
        let mut trouble = None;
        loop {
            match (self.turn().err(), &trouble) {
                (Some(new), old)
                    if old.as_ref().is_none_or(|it| {
                        std::mem::discriminant(it) != std::mem::discriminant(&new)
                    }) =>
                {
                    tracing::warn!("waiting for the cluster: {new}");
                    trouble = Some(new);
                }
                (None, Some(_)) => {
                    tracing::info!("the cluster's map can be read again");
                    trouble = None;
                }
                _ => {}
            }
            if !goes_on() {
                self.lease.map(|(lease, _)| self.joining.registry.revoke(lease));
                return;
            }
        }
    }

    fn turn(&mut self) -> Result<(), membership::Error> {
        self.stay_registered()?;
        let registry = &mut self.joining.registry;
        let known = self.map.as_ref().map_or(Revision::default(), |it| it.0);
        if let Some((revision, map)) = registry.map_since(known)? {
            (self.tell_node)(map.number);
            self.map = Some((revision, map, Instant::now()));
        }
        self.tend_pass();
        let (registry, Some((revision, map, since))) = (&mut self.joining.registry, &self.map)
        else {
            return Ok(());
        };
        check_policy(map, self.own.evicts)?;
        let all = registry.registrations()?;
        // Another node that has taken its address keeps it.
        let listed = all.iter().find(|it| it.address == self.own.address);
        if let Some((lease, _)) =
            self.lease.filter(|_| listed.is_none_or(|it| it.id == self.own.id && *it != self.own))
        {
            return registry.register(&self.own, lease);
        }
        if map.is_timed() || self.at_rest.as_ref().is_none_or(|it| it.0 != *revision || it.1 != all)
        {
            match map.next(&all, since.elapsed()) {
                Some(next) if registry.publish(*revision, &next)? && next.number != map.number => {
                    let count = next.nodes.iter().filter(|it| it.is_up).count();
                    tracing::info!(
                        map = next.number,
                        nodes = count,
                        settled = next.is_settled(),
                        "published a new map"
                    );
                }
                Some(_) => {}
                None => self.at_rest = Some((*revision, all)),
            }
        }
        Ok(())
    }

    fn stay_registered(&mut self) -> Result<(), membership::Error> {
        let (Joining { registry, life, options, .. }, now) = (&mut self.joining, Instant::now());
        let lease = match self.lease {
            Some((_, renewed)) if now - renewed < (*life / 6).min(Duration::from_secs(10)) => {
                return Ok(());
            }
            Some((lease, _)) if registry.renew(lease)? => lease,
            _ => {
                let (all, is_first) = (registry.registrations()?, self.lease.is_none());
                if is_first {
                    vet(&self.own, &all, options)?;
                } else if all
                    .iter()
                    .any(|it| it.address == self.own.address && it.id != self.own.id)
                {
                    return Err(membership::Error::Refused(
                        "another node has taken this one's address".into(),
                    ));
                }
                let lease = registry.grant(*life)?;
                registry.register(&self.own, lease).map(|()| lease)?
            }
        };
        self.lease = Some((lease, now));
        Ok(())
    }

    /// Takes the result of a pass, and starts the next when one is due.
    fn tend_pass(&mut self) {
        let Some((_, map, _)) = &self.map else { return };
        let ended = self.pass.take_if(|it| it.has_ended() || it.map != map.number);
        if let Some((took, Some(progress))) = ended.map(|it| (it.began.elapsed(), it.finish())) {
            (self.own.progress, self.next_try) =
                (Some(progress), Instant::now() + RETRY_PAUSE.max(took));
        }
        let is_due = match &self.own.progress {
            Some((number, progress)) if *number == map.number => {
                *progress != Progress::Done && self.next_try <= Instant::now()
            }
            _ => true,
        };
        if self.pass.is_some()
            || !is_due
            || !map.find(self.own.id).is_some_and(|it| map.node(it).is_up)
        {
            return;
        }
        match self.own.may_skip_pass(map) {
            true => self.own.progress = Some((map.number, Progress::Done)),
            false => self.pass = Pass::start(&self.joining, self.own.id, map.number),
        }
    }
}

/// Writes wait for a node as soon as it has joined, so one that others could not use stays out.
fn vet(
    own: &Registration,
    all: &[Registration],
    options: &Options,
) -> Result<(), membership::Error> {
    let refused = |why: String| membership::Error::Setting(format!("this node cannot join: {why}"));
    let is_local = |it: &Registration| {
        it.address.starts_with("localhost:")
            || it.address.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_loopback())
    };
    let peers = || all.iter().filter(|it| it.address != own.address);
    if let Some(peer) = peers().find(|it| is_local(it) != is_local(own)) {
        return Err(refused(format!(
            "only one of {} and {} is on loopback; see --advertise",
            own.address, peer.address
        )));
    }
    let reach = |it: &Registration| {
        kv_client::Client::connect_with(&it.address, options.clone().timeout(VETTING_LIMIT))
            .map(drop)
    };
    reach(own).map_err(|why| {
        refused(format!("it cannot use itself at the address that it advertises: {why}"))
    })?;
    let any = peers().take(3).fold(None, |so_far, it| match so_far {
        Some(Ok(())) => so_far,
        _ => Some(reach(it)),
    });
    any.unwrap_or(Ok(())).map_err(|why| refused(format!("it cannot use the other nodes: {why}")))
}
