//! The control thread: it answers the node, looks after idle lanes, and starts the cleaner.
//!
//! It sleeps until the node speaks or a report is due, unless it owes an answer that a pinned lane holds back.

use std::{
    error::Error,
    io::{self, IoSliceMut},
    sync::Arc,
    time::{Duration, Instant},
};

use fabric::Deadline;
use layouts::control::{MAX_FRAME_BYTES, ToClient, take_frame};
use rustix::event::PollFlags;

use super::{
    connection::Connection,
    lane::IdleLanes,
    pooled_lane::{LanePool, PooledLane},
    steering::Steering,
    threads::{self, block_on},
};
use crate::{protocol::cleaner::serve_jobs, state::lock};

/// How soon, and at last how often, it looks whether a section that holds an answer back has ended.
const FIRST_LOOK: Duration = Duration::from_micros(100);
const LAST_LOOK: Duration = Duration::from_millis(10);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// Bounds each step of cleaning. It is no user's deadline, and long enough to outwait a lease.
const CLEANING_STEP: Duration = Duration::from_secs(30);

pub fn spawn(connection: Arc<Connection>, pool: Arc<LanePool>) -> io::Result<()> {
    threads::spawn("farkv-control", move || {
        let Err(reason) = converse(&connection, &pool);
        connection.abort(&reason.to_string());
        // An `shm` lane would keep the whole region of a dead node in memory.
        pool.dismiss(|lane| !lane.is_live());
    })?;
    Ok(())
}

fn converse(
    connection: &Arc<Connection>,
    pool: &Arc<LanePool>,
) -> Result<std::convert::Infallible, Box<dyn Error>> {
    let session = &connection.session;
    let (mut input, mut scratch) = (Vec::new(), vec![0; 16 << 10]);
    let (mut look, mut is_all_sent, mut reported) = (None::<Duration>, true, Instant::now());
    let mut steering = Steering::new();
    loop {
        let events = if is_all_sent { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
        if connection.stream.wait(events, Some(look.unwrap_or(REPORT_INTERVAL)))? {
            match connection.stream.receive(&mut [IoSliceMut::new(&mut scratch)]) {
                Ok(bytes) => input.extend_from_slice(&scratch[..bytes]),
                Err(it) if it.kind() == io::ErrorKind::UnexpectedEof => {
                    return Err("the node closed the session".into());
                }
                Err(error) => return Err(format!("the control connection failed: {error}").into()),
            }
        }
        if is_all_sent && reported.elapsed() >= REPORT_INTERVAL {
            (reported, is_all_sent) = (Instant::now(), !connection.report());
        }
        let mut tends = look.is_some();
        while let Some(messages) = take_frame::<Vec<ToClient>>(&mut input, MAX_FRAME_BYTES)? {
            tends |= messages.iter().any(|it| {
                matches!(
                    it,
                    ToClient::Ping(_) | ToClient::Recall | ToClient::Outdated | ToClient::Suspended
                )
            });
            receive(connection, pool, messages);
        }
        if tends {
            pool.tend(session);
        }
        if tends || session.owes_answer() || !is_all_sent || session.has_ended() {
            is_all_sent = connection.send_messages();
        }
        steering.tick(connection, pool);
        look = session.owes_answer().then(|| look.map_or(FIRST_LOOK, |it| LAST_LOOK.min(it * 2)));
    }
}

/// Takes one frame whole, so that a client which closes as soon as it has its segment still finds
/// the job that came with it.
fn receive(connection: &Arc<Connection>, pool: &Arc<LanePool>, messages: Vec<ToClient>) {
    let wakes =
        messages.iter().any(|it| !matches!(it, ToClient::Ping(_) | ToClient::Retired { .. }));
    let mut has_cleaner = lock(&connection.has_cleaner);
    for message in messages {
        match message {
            ToClient::Card(card) => connection.router.learn_card(card),
            ToClient::Figures(number, figures) => connection.inquiries.answer(number, *figures),
            // Some nodes suspend a lane by destroying it, which an idle lane must learn before it posts.
            ToClient::Suspended => {
                connection.router.revise();
                connection.session.receive(message);
            }
            message => connection.session.receive(message),
        }
    }
    if !*has_cleaner && connection.session.has_job() {
        let (own, pool) = (connection.clone(), pool.clone());
        *has_cleaner = threads::spawn("farkv-cleaner", move || clean(&own, &pool)).is_ok();
        if !*has_cleaner {
            connection.session.decline_job();
            connection.send_messages();
        }
    }
    drop(has_cleaner);
    if wakes {
        connection.changed.notify_all();
    }
}

fn clean(connection: &Arc<Connection>, pool: &Arc<LanePool>) {
    let deadline = &mut Deadline::after(CLEANING_STEP);
    connection.await_connector(deadline);
    match PooledLane::open(connection, pool, deadline) {
        Ok(mut lane) => {
            *lock(&connection.cleaners_failure) = None;
            block_on(serve_jobs(&mut lane.worker));
        }
        Err(error) => {
            tracing::warn!("cannot clean: {error}");
            *lock(&connection.cleaners_failure) = Some(error);
        }
    }
    *lock(&connection.has_cleaner) = false;
    connection.session.decline_job();
    connection.send_messages();
    connection.changed.notify_all();
}
