//! The threads for work that would hold an event loop up. A connection has at most one task in them.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, mpsc},
};

use super::{
    event_loop::{Event, Inbox},
    spawn,
};
use crate::commands::{Context, Done, Fault, Session};

type Task = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub struct Pool(mpsc::Sender<Task>);

#[derive(Clone)]
pub struct Pools {
    /// For large values, and commands with many keys.
    pub values: Pool,
    /// For walks through the whole store, so that those hold up nothing else.
    pub walks: Pool,
}

impl Pools {
    pub fn start() -> io::Result<Self> {
        Ok(Self { values: Pool::start("values", 8)?, walks: Pool::start("walks", 4)? })
    }
}

impl Pool {
    fn start(name: &str, threads: usize) -> io::Result<Self> {
        let (sender, tasks) = mpsc::channel::<Task>();
        let tasks = Arc::new(Mutex::new(tasks));
        for _ in 0..threads {
            let tasks = tasks.clone();
            let next = move || tasks.lock().ok()?.recv().ok();
            spawn(name, move || std::iter::from_fn(next).for_each(|task| task()))?;
        }
        Ok(Self(sender))
    }

    /// Has some work done for a session, and what it came to sent to that session's event loop.
    pub fn run(
        &self,
        session: &Session,
        (inbox, token): (&Inbox, usize),
        work: impl FnOnce(Context<'_>) -> Done + Send + 'static,
    ) {
        let (gateway, may_write, inbox) =
            (session.gateway.clone(), session.context().may_write, inbox.clone());
        _ = self.0.send(Box::new(move || {
            let done =
                catch_unwind(AssertUnwindSafe(|| work(Context { gateway: &gateway, may_write })));
            drop(gateway);
            let panicked = |_| Done::Replied(Err(Fault::InDoubt("the gateway panicked".into())));
            inbox.send(Event::Finished(token, done.unwrap_or_else(panicked)));
        }));
    }
}
