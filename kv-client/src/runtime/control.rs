//! The control thread: it answers the node, looks after idle lanes, and starts the cleaner.
//!
//! It sleeps until the node speaks or a report is due, unless it owes an answer that some call holds back.

use std::{
    error::Error,
    io::{self, IoSliceMut},
    sync::Arc,
    time::{Duration, Instant},
};

use fabric::Deadline;
use layouts::control::{MAX_FRAME_BYTES, ToClient, take_frame};
use rustix::event::PollFlags;

use super::{block_on, connection::Connection, pool::Pool};
use crate::state::{Session, lock};

/// How soon, and at last how often, it looks whether a call that holds an answer back has ended.
const FIRST_LOOK: Duration = Duration::from_micros(100);
const LAST_LOOK: Duration = Duration::from_millis(10);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// Bounds each step of cleaning. It is no user's deadline, and long enough to outwait a lease.
const CLEANING_STEP: Duration = Duration::from_secs(30);

pub fn spawn(connection: Arc<Connection>, pool: Arc<Pool>) -> io::Result<()> {
    super::spawn("farkv-control", move || {
        let Err(reason) = converse(&connection);
        connection.abort(&reason.to_string());
        // An `shm` lane would keep the whole region of a dead node in memory.
        pool.dismiss(|worker| worker.session().has_ended());
    })?;
    Ok(())
}

fn converse(connection: &Arc<Connection>) -> Result<std::convert::Infallible, Box<dyn Error>> {
    let session = &connection.session;
    let (mut input, mut scratch) = (Vec::new(), vec![0; 16 << 10]);
    let (mut look, mut is_flushed, mut reported) = (None::<Duration>, true, Instant::now());
    let mut is_gathered = false;
    loop {
        let events = if is_flushed { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
        if connection.stream.wait(events, Some(look.unwrap_or(REPORT_INTERVAL)))? {
            match connection.stream.receive(&mut [IoSliceMut::new(&mut scratch)]) {
                Ok(bytes) => input.extend_from_slice(&scratch[..bytes]),
                Err(it) if it.kind() == io::ErrorKind::UnexpectedEof => {
                    return Err("the node closed the session".into());
                }
                Err(error) => return Err(format!("the control connection failed: {error}").into()),
            }
        }
        if is_flushed && reported.elapsed() >= REPORT_INTERVAL {
            (reported, is_flushed) = (Instant::now(), !connection.report());
        }
        is_gathered = is_gathered || gather_cache(session);
        let mut tends = look.is_some();
        while let Some(messages) = take_frame::<Vec<ToClient>>(&mut input, MAX_FRAME_BYTES)? {
            tends |= messages.iter().any(|it| matches!(it, ToClient::Ping(_) | ToClient::Recall));
            receive(connection, messages);
        }
        if tends {
            connection.tend_idle_lanes();
        }
        if tends || session.owes_answer() || !is_flushed || session.has_ended() {
            is_flushed = connection.flush();
        }
        look = session.owes_answer().then(|| look.map_or(FIRST_LOOK, |it| LAST_LOOK.min(it * 2)));
    }
}

/// Has the address cache moved to huge pages, if it is time to. This thread must not take so long.
fn gather_cache(session: &Arc<Session>) -> bool {
    session.addresses.as_ref().is_some_and(|it| it.is_worth_gathering()) && {
        let session = session.clone();
        let gather = move || {
            let bytes = session.addresses.as_ref().map_or(0, |it| it.gather());
            tracing::debug!("{bytes} bytes of the address cache are on huge pages");
        };
        super::spawn("farkv-pages", gather).is_ok()
    }
}

/// Takes one frame whole, so that a client which closes as soon as it has its segment still finds
/// the job that came with it.
fn receive(connection: &Arc<Connection>, messages: Vec<ToClient>) {
    let wakes =
        messages.iter().any(|it| !matches!(it, ToClient::Ping(_) | ToClient::Retired { .. }));
    let mut has_cleaner = lock(&connection.has_cleaner);
    messages.into_iter().for_each(|message| connection.session.receive(message));
    if !*has_cleaner && connection.session.has_job() {
        let own = connection.clone();
        *has_cleaner = super::spawn("farkv-cleaner", move || clean(&own)).is_ok();
        if !*has_cleaner {
            connection.session.decline_job();
            connection.flush();
        }
    }
    drop(has_cleaner);
    if wakes {
        connection.changed.notify_all();
    }
}

fn clean(connection: &Arc<Connection>) {
    let deadline = &mut Deadline::after(CLEANING_STEP);
    connection.await_connector(deadline);
    match connection.open_worker(deadline) {
        Ok(mut worker) => {
            *lock(&connection.cleaners_failure) = None;
            block_on(worker.serve_jobs());
        }
        Err(error) => {
            tracing::warn!("cannot clean: {error}");
            *lock(&connection.cleaners_failure) = Some(error);
        }
    }
    *lock(&connection.has_cleaner) = false;
    connection.session.decline_job();
    connection.flush();
    connection.changed.notify_all();
}
