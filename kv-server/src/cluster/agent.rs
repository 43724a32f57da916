//! The thread that enters the cluster, keeps the node registered, and publishes maps that are due.

use std::time::{Duration, Instant};

use layouts::region::{Lineage, Partitions};
use membership::{Candidate, Error, Lease, Map, Obstacle, Progress, Registration, Revision};

use super::{Joining, Local, News, pass::Pass, probes};

/// How often it looks for a new map, and for nodes that have come or gone.
const POLL_PAUSE: Duration = Duration::from_millis(100);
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
    /// The latest map, and when it first saw that.
    map: Option<(Revision, Map, Instant)>,
    /// The revision of the last map that the node and its store were told of.
    followed: Option<Revision>,
    /// What it last found to need no new map.
    at_rest: Option<(Revision, Vec<Registration>)>,
    pass: Option<Pass>,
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
            map: None,
            followed: None,
            at_rest: None,
            pass: None,
            next_try: Instant::now(),
        }
    }

    /// `goes_on` waits for a time, and says whether the node still runs.
    pub fn run(mut self, local: &Local, goes_on: impl Fn(Duration) -> bool) {
        let (mut trouble, mut told) = (None, None);
        loop {
            let result = self.turn(local);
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
            let is_kept_out = self.lease.is_none() && matches!(trouble, Some(Error::Refused(_)));
            if !goes_on(if is_kept_out { ENTRY_PAUSE } else { POLL_PAUSE }) {
                return self.leave();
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
        let Some((_, map, _)) = &self.map else { return false };
        map.find(self.own.id).is_some_and(|it| map.node(it).is_up)
    }

    fn leave(&mut self) {
        self.lease.take().map(|(lease, _)| self.joining.registry.revoke(lease));
    }

    /// Gives the registration up, so that the next map drops the node without waiting for its lease.
    /// If etcd misses the revocation, the lease lapses, since nothing renews it.
    fn step_aside(&mut self) {
        self.pass = None;
        self.leave();
    }

    fn turn(&mut self, local: &Local) -> Result<(), Error> {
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
        let known = self.map.as_ref().map(|it| it.0);
        self.read_map(known.unwrap_or_default())?;
        self.follow_map(local)?;
        self.tend_pass();
        let all = self.joining.registry.registrations()?;
        // Another node that has taken its address keeps it.
        let listed = all.iter().find(|it| it.address == self.own.address);
        match self.lease.filter(|_| listed.is_none_or(|it| it.id == self.own.id && *it != self.own))
        {
            Some((lease, _)) => self.joining.registry.register(&self.own, lease),
            None => self.publish_next_map(all),
        }
    }

    /// Reads the map if it has changed since a revision. Fails, and leaves, if the map is that of
    /// another cluster, under which the node's pass would delete every key.
    fn read_map(&mut self, known: Revision) -> Result<(), Error> {
        if let Some((revision, map)) = self.joining.registry.map_since(known)?
            && self.map.as_ref().is_none_or(|old| (old.0, &old.1) != (revision, &map))
        {
            self.map = Some((revision, map, Instant::now()));
        }
        let checked = self.map.as_ref().map_or(Ok(()), |it| it.1.check_store(&self.lineage));
        checked.inspect_err(|_| self.leave()).map_err(stays_out)
    }

    /// Tells the node of the map, and records in the store what the map has the node hold.
    fn follow_map(&mut self, local: &Local) -> Result<(), Error> {
        let Some((revision, map, _)) = &self.map else { return Ok(()) };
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
        let mut witnesses = match &self.map {
            Some((_, map, _)) if self.candidate().needs_witnesses(map) => {
                probes::answering(&peers, &self.joining.options)
            }
            _ => Vec::new(),
        };
        self.read_map(self.map.as_ref().map(|it| it.0).unwrap_or_default())?;
        let all = self.joining.registry.registrations()?;
        // What answered may be a new node at a dead one's address. It has unregistered that one.
        witnesses.retain(|id| all.iter().any(|it| it.id == *id));
        let Some((revision, map, _)) = &self.map else { return Ok(()) };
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
                self.publish_next_map(all)?;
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

    fn publish_next_map(&mut self, all: Vec<Registration>) -> Result<(), Error> {
        let Some((revision, map, since)) = &self.map else { return Ok(()) };
        if !map.is_timed()
            && self.at_rest.as_ref().is_some_and(|it| (it.0, &it.1) == (*revision, &all))
        {
            return Ok(());
        }
        match map.next(&all, since.elapsed()) {
            Some(next)
                if self.joining.registry.publish(*revision, &next)?
                    && next.number != map.number =>
            {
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
        Ok(())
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
        if self.pass.is_some() || !is_due || !self.is_up() {
            return;
        }
        match self.own.may_skip_pass(map) {
            true => self.own.progress = Some((map.number, Progress::Done)),
            false => self.pass = Pass::start(&self.joining, self.own.id, map.number),
        }
    }
}
