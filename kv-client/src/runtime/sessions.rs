//! All the sessions of one client, whichever thread holds them.
//!
//! The hazard: a program drops its client and exits while a background thread is opening or closing a
//! session. That session ends with no goodbye, so its node counts a fenced client and orders a census.
//! So the client of a cluster closes whatever is on this list when it is dropped.

use std::sync::{Arc, Mutex, RwLock, Weak};

use super::connection::{Connection, GOODBYE_LIMIT};
use crate::{Error, state::lock};

#[derive(Debug)]
pub struct Sessions {
    /// None once it is closed.
    list: Mutex<Option<Vec<Weak<Connection>>>>,
    /// Shared by the threads that wait for a node's welcome.
    greeting: RwLock<()>,
}

impl Default for Sessions {
    fn default() -> Self {
        Self { list: Some(Vec::new()).into(), greeting: ().into() }
    }
}

impl Sessions {
    /// Begins a session and lists it, unless the client has been closed.
    pub fn add(
        &self,
        begin: impl FnOnce() -> Result<Arc<Connection>, Error>,
    ) -> Result<Arc<Connection>, Error> {
        let closed = || Error::not_applied("the client was closed");
        let _greeting = self.greeting.read();
        lock(&self.list).as_ref().ok_or_else(closed)?;
        let connection = begin()?;
        if let Some(list) = &mut *lock(&self.list) {
            list.retain(|it| it.strong_count() > 0);
            list.push(Arc::downgrade(&connection));
            return Ok(connection);
        }
        connection.close(GOODBYE_LIMIT);
        Err(closed())
    }

    /// Says goodbye on each. It waits only briefly for a node that has not yet sent its welcome.
    #[cfg(feature = "cluster")]
    pub fn close(&self) {
        let list = lock(&self.list).take();
        list.iter().flatten().filter_map(Weak::upgrade).for_each(|it| it.close(GOODBYE_LIMIT));
        let mut deadline = fabric::Deadline::after(GOODBYE_LIMIT);
        while self.greeting.try_write().is_err() && deadline.remaining().is_some() {
            deadline.sleep(std::time::Duration::from_millis(1));
        }
    }
}
