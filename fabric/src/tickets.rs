//! The tickets that a host has given out and not yet voided.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use layouts::{
    ClientId,
    control::{Answer, Ticket},
};

use crate::Host;

#[derive(Clone, Default)]
pub(crate) struct Tickets(Arc<Mutex<HashMap<ClientId, [u8; 16]>>>);

impl Tickets {
    pub(crate) fn issue(&self, client: ClientId) -> Ticket {
        let secret = random_bytes();
        lock(&self.0).insert(client, secret);
        Ticket { client, secret }
    }

    /// Returns whether the client had a ticket.
    pub(crate) fn void(&self, client: ClientId) -> bool {
        lock(&self.0).remove(&client).is_some()
    }

    pub(crate) fn check(&self, ticket: &Ticket) -> Answer<()> {
        // As numbers, the secrets are compared in a time that says nothing of where they differ.
        let secret = lock(&self.0).get(&ticket.client).copied().map(u128::from_ne_bytes);
        if secret == Some(u128::from_ne_bytes(ticket.secret)) {
            return Ok(());
        }
        Err("the ticket is wrong, or its session has ended; connect again".to_owned())
    }
}

/// Refuses one more lane to a client that has this many.
pub(crate) fn check_lane_count(lanes: usize) -> Answer<()> {
    if lanes < Host::MAX_LANES_PER_CLIENT {
        return Ok(());
    }
    Err(format!("a client may have at most {} lanes; close one first", Host::MAX_LANES_PER_CLIENT))
}

pub(crate) fn random_bytes() -> [u8; 16] {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has a source of random bytes");
    bytes
}

/// Locks tables that are sound after every step, so that another thread's panic does not matter.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
