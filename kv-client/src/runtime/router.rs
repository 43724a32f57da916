//! How a session's lanes are opened now: over which transport, and why.
//!
//! A session changes its transport, or its cards, without ending. The router then raises its
//! revision, and each lane changes over before its next call. So no write is left in doubt.

use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use fabric::{AnyLane, CardOptions, ConnectError, Connector, Deadline, Transport, control::Peer};
use layouts::{Geometry, control::Welcome, rdma::CardState};

use super::meters::Meters;
use crate::{Error, state::lock};

/// The transport that a session uses, and why.
#[derive(Clone, Debug)]
pub struct Choice {
    pub transport: Transport,
    pub reason: String,
}

/// When a session that is not on `rdma` tries it again. It always does when a port has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    Never,
    Soon,
    /// The cause is a limit, which a small probe would not meet.
    Seldom,
}

impl Retry {
    pub fn after(error: &ConnectError) -> Self {
        match error {
            ConnectError::NotServed(_) | ConnectError::Absent(_) | ConnectError::CardDown(_) => {
                Self::Never
            }
            _ => Self::Soon,
        }
    }
}

#[derive(Debug)]
pub struct Router {
    node: Peer,
    welcome: Welcome,
    geometry: Geometry,
    pub card: CardOptions,
    /// The changes to this host's devices before the session.
    earlier_changes: u64,
    /// The transport that the user named.
    pub only: Option<Transport>,
    meters: Arc<Meters>,
    state: Mutex<State>,
    /// Always odd, so that a new lane looks at it too.
    pub revision: AtomicU32,
    /// Set when a card has failed to reach the node's, to whether another was known to.
    lost_path: OnceLock<bool>,
}

#[derive(Debug)]
struct State {
    /// Or why no lane can be opened. On `shm` it holds the mapping.
    connector: Result<Arc<Connector>, String>,
    /// None until the first lane is open.
    choice: Option<Choice>,
    retry: Retry,
    /// Why some lane is not where it should be.
    straggler: Option<String>,
    has_warned_of_straggler: bool,
    /// What the node has last said of its card, and how often it has spoken.
    nodes_card: (CardState, u64),
    is_closed: bool,
}

impl Router {
    pub fn new(
        node: Peer,
        mut welcome: Welcome,
        geometry: Geometry,
        mut card: CardOptions,
        only: Option<Transport>,
        meters: Arc<Meters>,
    ) -> Self {
        welcome.admission.generations = Vec::new();
        card.has_fallback = only.is_none() && welcome.offers.tcp;
        let offered = welcome.offers.rdma.clone().map(|it| CardState::Up(Box::new(it.into())));
        let state = Mutex::new(State {
            connector: Err("the session has no transport yet".to_owned()),
            choice: None,
            retry: Retry::Never,
            straggler: None,
            has_warned_of_straggler: false,
            nodes_card: (offered.unwrap_or(CardState::Absent), 0),
            is_closed: false,
        });
        let (revision, lost_path) = (AtomicU32::new(1), OnceLock::new());
        let earlier_changes = card.device_changes();
        Self {
            node,
            welcome,
            geometry,
            card,
            earlier_changes,
            only,
            meters,
            state,
            revision,
            lost_path,
        }
    }

    pub fn has_chosen(&self) -> bool {
        lock(&self.state).choice.is_some()
    }

    pub fn transport(&self) -> Transport {
        lock(&self.state).choice.as_ref().map_or(Transport::Tcp, |it| it.transport)
    }

    pub fn choice(&self) -> Choice {
        let state = lock(&self.state);
        let unchosen = || Choice { transport: Transport::Tcp, reason: String::new() };
        let mut choice = state.choice.clone().unwrap_or_else(unchosen);
        let remark = state.connector.as_ref().ok().and_then(|it| it.remark());
        remark.iter().chain(&state.straggler).for_each(|it| choice.reason += &format!("; {it}"));
        choice
    }

    /// What the node serves, the best first.
    pub fn served(&self) -> Vec<Transport> {
        let (offers, has_card) =
            (&self.welcome.offers, matches!(lock(&self.state).nodes_card.0, CardState::Up(_)));
        let all = Transport::ALL.iter().zip([has_card, offers.shm.is_some(), offers.tcp]);
        all.filter(|it| it.1).map(|it| *it.0).collect()
    }

    pub fn connector(&self) -> Result<Arc<Connector>, Error> {
        lock(&self.state).connector.clone().map_err(Error::not_applied)
    }

    pub fn retry(&self) -> Retry {
        lock(&self.state).retry
    }

    /// How often the node has described its card, and how often this host's devices have changed.
    pub fn changes(&self) -> (u64, u64) {
        (lock(&self.state).nodes_card.1, self.card.device_changes() - self.earlier_changes)
    }

    /// A new connector, which the session does not use yet.
    pub fn connect(
        &self,
        transport: Transport,
        deadline: &mut Deadline,
    ) -> Result<Connector, ConnectError> {
        let (node, welcome, card) = (&self.node, &self.welcome, &self.card);
        if transport != Transport::Rdma {
            return Connector::new(node, welcome, self.geometry, transport, card, deadline);
        }
        let nodes_card = lock(&self.state).nodes_card.0.clone();
        Connector::over_cards(node, welcome, &nodes_card, card, self.connector().ok().as_deref())
    }

    /// Has lanes opened this way from now on. `retry` matters only if that is not `rdma`.
    pub fn set_route(&self, connector: Arc<Connector>, reason: String, retry: Retry) {
        let choice = Choice { transport: connector.transport(), reason };
        let mut state = lock(&self.state);
        if state.is_closed {
            return;
        }
        let before = state.choice.replace(choice.clone());
        // Dropping it may close a device, so it outlives the lock.
        let _earlier = std::mem::replace(&mut state.connector, Ok(connector));
        (state.retry, state.straggler) = (retry, None);
        drop(state);
        self.revise();
        before.inspect(|it| self.meters.note_switch(it.transport, &choice));
    }

    /// Gives `rdma` up for now: the session goes on over `tcp` if it may, and otherwise opens no lane.
    pub fn leave_rdma(&self, why: &dyn std::fmt::Display, retry: Retry) {
        let reason = format!("cannot use rdma: {why}");
        match self.fallback() {
            Some(connector) => self.set_route(connector.into(), reason, retry),
            None => self.refuse_lanes(reason, retry),
        }
    }

    fn fallback(&self) -> Option<Connector> {
        // A connector for `tcp` is made without waiting.
        let connect =
            || self.connect(Transport::Tcp, &mut Deadline::after(Default::default())).ok();
        self.card.has_fallback.then(connect).flatten()
    }

    fn refuse_lanes(&self, reason: String, retry: Retry) {
        let mut state = lock(&self.state);
        let _earlier = std::mem::replace(&mut state.connector, Err(reason));
        state.retry = retry;
        drop(state);
        self.revise();
    }

    /// For the end of the session.
    pub fn close(&self) {
        lock(&self.state).is_closed = true;
        self.refuse_lanes("the session has ended".to_owned(), Retry::Never);
    }

    /// Has each lane check, before its next call, that it is still where it should be.
    pub fn revise(&self) {
        self.revision.fetch_add(2, Relaxed);
    }

    /// Takes what the node says of its card. It does not wait, and so suits the control thread.
    pub fn learn_card(&self, card: CardState) {
        let down = ConnectError::of_card(&card);
        let mut state = lock(&self.state);
        state.nodes_card = (card, state.nodes_card.1 + 1);
        drop(state);
        match down {
            Some(why) if self.has_chosen() && self.transport() == Transport::Rdma => {
                self.leave_rdma(&why, Retry::Never)
            }
            _ => self.revise(),
        }
    }

    /// One more lane. Where `rdma` gives none and `tcp` may be used, it is on `tcp`.
    pub fn open_lane(&self, deadline: &mut Deadline) -> Result<AnyLane, Error> {
        let failed = |error| Error::not_applied(format_args!("cannot open a lane: {error}"));
        let connector = self.connector()?;
        let Some(fallback) = self.fallback().filter(|_| connector.transport() == Transport::Rdma)
        else {
            return connector.open(deadline).map_err(failed);
        };
        let share = &mut Deadline::after(deadline.remaining().unwrap_or_default() / 2);
        connector.open(share).or_else(|why| {
            let lane = fallback.open(deadline).map_err(failed)?;
            let is_current = self.connector().is_ok_and(|it| Arc::ptr_eq(&it, &connector));
            match connector.survey().proven {
                0 if is_current => self.leave_rdma(&why, Retry::Soon),
                _ => self.note_straggler(format!("some lanes use tcp: {why}")),
            }
            Ok(lane)
        })
    }

    /// Has the lanes looked at again soon, since one is not where it should be.
    pub fn note_straggler(&self, why: String) {
        let mut state = lock(&self.state);
        state.straggler = Some(why.clone());
        let has_warned = std::mem::replace(&mut state.has_warned_of_straggler, true);
        drop(state);
        if !has_warned {
            tracing::warn!("{why}");
        }
    }

    /// Whether one has been noted since this was last asked.
    pub fn take_straggler(&self) -> bool {
        lock(&self.state).straggler.take().is_some()
    }

    pub fn note_lost_path(&self) {
        self.lost_path.get_or_init(|| self.connector().is_ok_and(|it| it.survey().proven > 1));
    }

    /// Whether the path that was lost was the only one.
    pub fn has_lost_every_path(&self) -> bool {
        self.lost_path.get() == Some(&false)
    }
}
