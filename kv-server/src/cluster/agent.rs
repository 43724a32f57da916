//! The thread that enters the cluster, keeps the node registered, and publishes maps that are due.

use std::time::{Duration, Instant};

use layouts::region::{Lineage, Partitions};
use membership::{
    Candidate, Error, Lease, Obstacle, Outage, Progress, Registration, Revision, Settings,
};

use super::{
    Joining, Local, News,
    lookout::Lookout,
    pass::{Abandoned, Pass},
    probes,
    publisher::{Publisher, Sighting},
};

/// How often it looks at its own node and its pass. It asks etcd that often only while it has no
/// watch, or after a failure.
const TICK: Duration = Duration::from_millis(100);
/// The same while something keeps it out, since each try may probe every other node.
const ENTRY_PAUSE: Duration = Duration::from_millis(400);
/// A pass that failed is tried again after this, or after as long as it took.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// How far a node has come into its cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// An earlier node may still be registered at its address.
    Starting,
    Waiting,
    Entered,
}

pub struct Agent {
    joining: Joining,
    own: Registration,
    lineage: Lineage,
    /// See [`Candidate::listed`].
    listed: Option<Partitions>,
    phase: Phase,
    /// The lease of its registration, and when that was last renewed.
    lease: Option<(Lease, Instant)>,
    /// The life of the last lease that etcd granted.
    granted: Option<Duration>,
    /// The latest map.
    seen: Option<Sighting>,
    /// Those of its cluster, once it has read them.
    settings: Option<Settings>,
    /// The revision of the last map that the node and its store were told of.
    followed: Option<Revision>,
    publisher: Publisher,
    pass: Option<Pass>,
    abandoned: Abandoned,
    next_try: Instant,
}

fn stays_out(obstacle: Obstacle) -> Error {
    Error::Refused(format!("this node stays out: {obstacle}"))
}

impl Agent {
    pub fn new(joining: Joining, own: Registration, lineage: Lineage) -> Self {
        Self {
            joining,
            own,
            lineage,
            listed: None,
            phase: Phase::Starting,
            lease: None,
            granted: None,
            seen: None,
            settings: None,
            followed: None,
            publisher: Publisher::new(),
            pass: None,
            abandoned: Abandoned::default(),
            next_try: Instant::now(),
        }
    }

    pub fn max_clients(&self) -> usize {
        self.joining.max_clients
    }

    pub fn run(mut self, local: &Local, mut lookout: Lookout) {
        let (mut trouble, mut told) = (None, None);
        loop {
            let result = self.turn(local, &mut lookout);
            match (&result, &trouble) {
                (Err(Error::Unreachable(_)), Some(Error::Unreachable(_))) | (Ok(()), None) => {}
                (Err(new), Some(old)) if new == old => {}
                (Err(new), _) => tracing::warn!("waiting for the cluster: {new}"),
                (Ok(()), Some(_)) => tracing::info!("no longer waiting for the cluster"),
            }
            trouble = result.err();
            let membership = self.membership(trouble.as_ref());
            if told.replace(membership.clone()).as_ref() != Some(&membership) {
                (local.tell)(News::Membership(membership));
            }
            lookout.followers.set_outage(trouble.as_ref().map(|it| match it {
                Error::Unreachable(_) => Outage::NoEtcd,
                _ => Outage::Excluded,
            }));
            let goes_on = match &trouble {
                None => lookout.wait(TICK),
                Some(error) => {
                    lookout.invalidate();
                    let is_kept_out = self.lease.is_none() && matches!(error, Error::Refused(_));
                    lookout.rest(if is_kept_out { ENTRY_PAUSE } else { TICK })
                }
            };
            if !goes_on {
                self.step_aside();
                return self.abandoned.wait(self.joining.life);
            }
        }
    }

    /// Whether the node is a serving member, or why not.
    fn membership(&self, trouble: Option<&Error>) -> Result<(), String> {
        let is_registered =
            self.lease.is_some_and(|(lease, renewed)| renewed.elapsed() < lease.life);
        let why =
            || trouble.map_or("the cluster's map does not have it yet".into(), Error::to_string);
        (is_registered && self.is_up()).then_some(()).ok_or_else(why)
    }

    fn is_up(&self) -> bool {
        let Some(Sighting { map, .. }) = &self.seen else { return false };
        map.find(self.own.id).is_some_and(|it| map.node(it).is_up)
    }

    /// Gives the registration up, so that the next map drops the node without waiting for its lease.
    /// If etcd misses the revocation, the lease lapses, since nothing renews it.
    fn step_aside(&mut self) {
        self.abandoned.add(self.pass.take());
        self.lease.take().map(|(lease, _)| self.joining.registry.revoke(lease));
    }

    fn turn(&mut self, local: &Local, lookout: &mut Lookout) -> Result<(), Error> {
        if let Some(why) = (local.trouble)() {
            self.step_aside();
            return Err(Error::Refused(format!("this node cannot serve: {why}")));
        }
        if self.phase != Phase::Entered {
            self.enter(local)?;
        }
        if self.phase != Phase::Entered {
            return Ok(());
        }
        self.stay_registered()?;
        let has_changed = lookout.take_change(&self.joining.registry);
        if has_changed || lookout.followers.until_reading() == Some(Duration::ZERO) {
            self.confirm_map(lookout)?;
        }
        self.follow_map(local)?;
        self.tend_pass();
        if has_changed || self.publisher.revision != self.revision() {
            let all = self.joining.registry.registrations()?;
            self.publisher.note(self.revision(), all);
        }
        // Another node that has taken its address keeps it.
        let listed = self.publisher.registrations.iter().find(|it| it.address == self.own.address);
        let is_due = listed.is_none_or(|it| it.id == self.own.id && *it != self.own);
        let has_written = match self.lease.filter(|_| is_due) {
            Some((lease, _)) => self.joining.registry.register(&self.own, lease).map(|()| true)?,
            None => self.publish_next_map()?,
        };
        if has_written {
            lookout.invalidate();
        }
        Ok(())
    }

    fn revision(&self) -> Revision {
        self.seen.as_ref().map(|it| it.revision).unwrap_or_default()
    }

    /// Reads the map, and lets clients have leases from that read.
    fn confirm_map(&mut self, lookout: &Lookout) -> Result<(), Error> {
        let began = membership::now();
        self.read_map(self.revision())?;
        let Some(Sighting { map, .. }) = &self.seen else { return Ok(()) };
        let settings = match self.settings {
            Some(settings) => settings,
            None => *self.settings.insert(self.joining.registry.settings(map)?),
        };
        lookout.followers.confirm(map, settings, began);
        Ok(())
    }

    /// Reads the map if it has changed since a revision. Fails, and leaves, if the map is that of
    /// another cluster, under which the node's pass would delete every key.
    fn read_map(&mut self, known: Revision) -> Result<(), Error> {
        if let Some((revision, map)) = self.joining.registry.map_since(known)?
            && self.seen.as_ref().is_none_or(|old| (old.revision, &old.map) != (revision, &map))
        {
            self.seen = Some(Sighting { revision, map, since: Instant::now() });
        }
        let checked = self.seen.as_ref().map_or(Ok(()), |it| it.map.check_store(&self.lineage));
        checked.inspect_err(|_| self.step_aside()).map_err(stays_out)
    }

    /// Tells the node of the map, and records in the store what the map has the node hold.
    fn follow_map(&mut self, local: &Local) -> Result<(), Error> {
        let Some(Sighting { revision, map, .. }) = &self.seen else { return Ok(()) };
        if self.followed.replace(*revision) != Some(*revision) {
            (local.tell)(News::Map(map.number));
            self.lineage.partitions = map.partitions_of(self.own.id);
            local.record(&self.lineage)?;
        }
        super::check_policy(map, self.own.evicts)
    }

    fn candidate(&self) -> Candidate<'_> {
        let (listed, accepted) = (self.listed.as_ref(), self.joining.accepted);
        Candidate { own: &self.own, lineage: &self.lineage, listed, accepted }
    }

    /// Removes the registration that a killed node has left at this one's address, if it must go.
    pub fn make_way(&mut self) -> Result<(), Error> {
        self.read_map(Revision::default())?;
        if self.phase == Phase::Starting {
            let all = self.joining.registry.registrations()?;
            if all.iter().any(|it| self.candidate().displaces(it)) {
                self.joining.registry.unregister(&self.own.address)?;
            }
            self.phase = Phase::Waiting;
        }
        Ok(())
    }

    /// One attempt to enter the cluster. It comes to nothing if the map changes meanwhile.
    fn enter(&mut self, local: &Local) -> Result<(), Error> {
        self.make_way()?;
        let mut peers = self.joining.registry.registrations()?;
        peers.retain(|it| it.address != self.own.address);
        probes::vet(&self.own, &peers, &self.joining.options)?;
        let mut witnesses = match &self.seen {
            Some(Sighting { map, .. }) if self.candidate().needs_witnesses(map) => {
                probes::answering(&peers, &self.joining.options)
            }
            _ => Vec::new(),
        };
        self.read_map(self.revision())?;
        let all = self.joining.registry.registrations()?;
        // What answered may be a new node at a dead one's address. It has unregistered that one.
        witnesses.retain(|id| all.iter().any(|it| it.id == *id));
        let Some(Sighting { revision, map, .. }) = &self.seen else { return Ok(()) };
        if self.candidate().needs_keys(map) {
            // A listing is slow, so the next attempt asks the witnesses again.
            self.listed = Some(probes::list(&self.own, map, &self.joining.options)?);
            return Ok(());
        }
        let entry = match self.candidate().entry(map, &all, &witnesses) {
            Ok(entry) => entry,
            Err(Obstacle::Undecided) => {
                if self.joining.registry.publish(*revision, map)? {
                    self.lineage.successor = None;
                }
                return Ok(());
            }
            Err(obstacle) => {
                // With every other node down, nobody else would mark them so.
                self.publisher.note(*revision, all);
                self.publish_next_map()?;
                return Err(stays_out(obstacle));
            }
        };
        self.lineage = entry.pending;
        local.record(&self.lineage)?;
        let (revision, now) = (*revision, Instant::now());
        let lease = self.grant()?;
        if self.joining.registry.enter(revision, entry.map.as_ref(), &self.own, lease)? {
            (self.phase, self.lease, self.lineage) =
                (Phase::Entered, Some((lease, now)), entry.entered);
            let takes_a_place = entry.map.is_some();
            tracing::info!(id = %self.own.id, takes_a_place, "entered the cluster");
            local.record(&self.lineage)?;
        }
        Ok(())
    }

    /// Says whether it tried to.
    fn publish_next_map(&mut self) -> Result<bool, Error> {
        let Some(seen) = &self.seen else { return Ok(false) };
        self.publisher.publish(&mut self.joining.registry, seen, self.own.id)
    }

    /// Gets a lease, and warns once if it makes a failover slower than the operator asked for.
    fn grant(&mut self) -> Result<Lease, Error> {
        let asked = self.joining.life;
        let lease = self.joining.registry.grant(asked)?;
        if self.granted.replace(lease.life) != Some(lease.life) && lease.life > asked {
            tracing::warn!(
                "etcd granted a lease of {:?}, where --lease is {asked:?}, so a failover waits that \
                 long; etcd grants whole seconds, and at least 1.5 times its --election-timeout",
                lease.life
            );
        }
        Ok(lease)
    }

    fn stay_registered(&mut self) -> Result<(), Error> {
        let now = Instant::now();
        let lease = match self.lease {
            Some((lease, renewed))
                if now - renewed < (lease.life / 6).min(Duration::from_secs(10)) =>
            {
                return Ok(());
            }
            Some((lease, _)) if self.joining.registry.renew(lease)? => lease,
            _ => {
                self.lease = None;
                // The lease may be gone because another etcd answers, whose revisions say nothing.
                self.read_map(Revision::default())?;
                let (registry, own) = (&mut self.joining.registry, &self.own);
                if registry
                    .registrations()?
                    .iter()
                    .any(|it| it.address == own.address && it.id != own.id)
                {
                    return Err(Error::Refused("another node has taken this one's address".into()));
                }
                let lease = self.grant()?;
                self.joining.registry.register(&self.own, lease).map(|()| lease)?
            }
        };
        self.lease = Some((lease, now));
        Ok(())
    }

    /// Takes the result of a pass, and starts the next when one is due.
    fn tend_pass(&mut self) {
        let Some(Sighting { map, .. }) = &self.seen else { return };
        if let Some(ended) = self.pass.take_if(|it| it.has_ended()) {
            self.next_try = Instant::now() + RETRY_PAUSE.max(ended.began.elapsed());
            self.own.progress = Some(ended.finish());
        }
        self.abandoned.add(self.pass.take_if(|it| it.map != map.number));
        let is_due = match &self.own.progress {
            Some((number, progress)) if *number == map.number => {
                *progress != Progress::Done && self.next_try <= Instant::now()
            }
            _ => true,
        };
        if self.pass.is_some() || !is_due || !self.is_up() {
            return;
        }
        match self.own.may_skip_pass(map) {
            true => self.own.progress = Some((map.number, Progress::Done)),
            false => self.pass = Pass::start(&self.joining, self.own.id, map.number),
        }
    }
}
