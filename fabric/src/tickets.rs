//! The tickets that a host has given out and not yet voided.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use layouts::{
    ClientId,
    control::{Access, Answer, Ticket},
};

use crate::{Host, control::nonce};

#[derive(Clone, Default)]
pub(crate) struct Tickets(Arc<Mutex<HashMap<ClientId, Held>>>);

/// As numbers, secrets are compared in a time that says nothing of where they differ.
type Held = (u128, Access);

impl Tickets {
    pub(crate) fn issue(&self, client: ClientId, access: Access) -> Ticket {
        let secret = nonce();
        lock(&self.0).insert(client, (u128::from_ne_bytes(secret), access));
        Ticket { client, secret }
    }

    /// Returns whether the client had a ticket.
    pub(crate) fn void(&self, client: ClientId) -> bool {
        lock(&self.0).remove(&client).is_some()
    }

    pub(crate) fn check(&self, ticket: &Ticket) -> Answer<Access> {
        if let Some(&(secret, access)) = lock(&self.0).get(&ticket.client)
            && secret == u128::from_ne_bytes(ticket.secret)
        {
            return Ok(access);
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

/// Locks tables that are sound after every step, so that another thread's panic does not matter.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
