//! Asks a node for its figures within a session, which spares a connection and its handshake.

use std::sync::{
    Mutex,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use layouts::{
    control::{NodeStats, Profile, ToNode},
    metrics::Metrics,
};

use super::LaneWorker;
use crate::{
    protocol::engine::Stop,
    state::{SendGarbage, lock},
};

/// All that a node says of itself.
#[derive(Clone, Debug)]
pub struct Figures {
    pub stats: NodeStats,
    pub metrics: Metrics,
    /// A node of wire protocol 1 has none.
    pub profile: Option<Profile>,
}

#[derive(Debug, Default)]
pub struct Inquiries {
    asked: AtomicU64,
    /// The answer to the latest.
    latest: Mutex<Option<(u64, Figures)>>,
}

impl Inquiries {
    pub fn answer(&self, number: u64, (stats, metrics, profile): (NodeStats, Metrics, Profile)) {
        *lock(&self.latest) = Some((number, Figures { stats, metrics, profile: Some(profile) }));
    }
}

impl Figures {
    /// None if the node is too old to be asked in this way.
    pub async fn ask(worker: &mut LaneWorker) -> Result<Option<Self>, Stop> {
        let connection = worker.lane().connection.clone();
        let (session, Inquiries { asked, latest }) = (&connection.session, &connection.inquiries);
        if !connection.stream.version().has(&ToNode::AskFigures(0)) {
            return Ok(None);
        }
        // Under this lock, the numbers join the session's messages in their order.
        let number = {
            let mut control = session.control();
            let number = asked.fetch_add(1, Relaxed);
            control.outbox.push(ToNode::AskFigures(number));
            number
        };
        connection.send_messages();
        let answer = || lock(latest).as_ref().filter(|it| it.0 >= number).map(|it| it.1.clone());
        // The wait is the worker's, so that the lane goes on obeying recalls.
        while !session.has_ended() {
            worker.hand_over(SendGarbage::IfDue);
            let in_time = worker.wait_until(|_| answer().is_some()).await;
            match answer() {
                None if in_time => {}
                answer => return answer.map(Some).ok_or(Stop::TimedOut),
            }
        }
        Err(Stop::Disconnected)
    }
}
