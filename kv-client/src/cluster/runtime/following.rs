//! The thread that keeps a client's map current, and its lease running, while the client is in use.
//!
//! It always has one query at one node, which answers at each new map or lease. An idle client asks
//! nothing. Its map may then be out of date, which is safe: it has no lease, so its next call reads
//! every holder or waits for a lease (R4), and that call wakes this thread.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use fabric::{
    Deadline,
    control::{self as wire, OpenError, Stream},
};
use layouts::control::{MAX_FRAME_BYTES, MapNews, Opening, WireError, encode_frame, take_frame};
use membership::{Follower, Map, Miss, NodeId, NodeInfo, now};

use super::{
    client::{ClusterClient, Source},
    etcd::{BackgroundReader, EtcdReader},
    routes::Routes,
};
use crate::{
    Options,
    runtime::{Backoff, reach},
    state::random,
};

/// A client is idle once it has made no call for this many terms of a lease.
const IDLE_TERMS: u32 = 16;
/// However many calls are stalled, rounds begin no more often than this.
const LEAST_ROUND_PAUSE: Duration = Duration::from_millis(40);
/// The pause between reads of an etcd that fails doubles this often, from that between renewals.
const MOST_DOUBLINGS: u32 = 4;

struct Following {
    cluster: Weak<ClusterClient>,
    options: Options,
    follower: Follower,
    etcd: BackgroundReader,
    /// One, unless it is going round the nodes.
    streams: BTreeMap<NodeId, Stream>,
    last_used: Instant,
    round_began: Instant,
    /// It leaves etcd alone until then, if all the nodes pass maps on.
    next_read: Instant,
}

/// Why a client follows the map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Need {
    InUse,
    /// It is idle, but its map says that some keys are unavailable. No node would correct that.
    HasLoss,
}

pub fn start(cluster: &Arc<ClusterClient>, etcd: EtcdReader) -> io::Result<Thread> {
    let following = Following {
        cluster: Arc::downgrade(cluster),
        options: cluster.dialler.options.clone(),
        follower: Follower::new(random()),
        etcd: BackgroundReader::new(etcd),
        streams: BTreeMap::new(),
        last_used: Instant::now(),
        round_began: Instant::now(),
        next_read: Instant::now(),
    };
    crate::runtime::spawn("farkv-map", move || following.run())
}

impl Following {
    fn run(mut self) {
        // A program that makes one call and ends needs no more than its first lease.
        thread::sleep(LEAST_ROUND_PAUSE);
        while let Some((map, need)) = self.look() {
            let Some(need) = need else {
                self.streams.clear();
                thread::park();
                self.round_began = Instant::now();
                continue;
            };
            self.streams.retain(|&id, _| map.find(id).is_some());
            match self.follower.next(&map) {
                Some(node) => self.consult(node, &map),
                None => self.end_round(&map, need),
            }
        }
    }

    /// The client's map, and why to follow it. None once the client is gone.
    fn look(&mut self) -> Option<(Arc<Map>, Option<Need>)> {
        let cluster = self.cluster.upgrade()?;
        let routes = cluster.last_routes();
        // A long call, such as a check, takes the routes only once.
        let is_held = Arc::strong_count(&routes) > 2;
        if cluster.is_used.swap(false, Relaxed) || is_held || has_old_session(&routes) {
            self.last_used = Instant::now();
        }
        let need = match self.last_used.elapsed() < IDLE_TERMS * routes.map.term() {
            true => Some(Need::InUse),
            false => routes.map.has_loss().then_some(Need::HasLoss),
        };
        if need.is_none() {
            cluster.note_idle();
        }
        Some((routes.map.clone(), need))
    }

    fn consult(&mut self, node: &NodeInfo, map: &Map) {
        let answer = self.ask(node, map);
        let Some(cluster) = self.cluster.upgrade() else { return };
        let result = answer.and_then(|(news, asked)| {
            let update = map.update(&news, asked).ok_or(Miss::ForNow)?;
            cluster.adopt(update.map.as_ref().unwrap_or(map), update.leased_until, Source::Node);
            news.is_confirmed.then_some(()).ok_or(Miss::ForNow)
        });
        if result.is_ok() {
            cluster.note_attempt(None);
            self.streams.retain(|&id, _| id == node.id);
            self.postpone_read(map);
            self.round_began = Instant::now();
        }
        self.follower.note(node.id, result);
    }

    /// A node's answer, and the time just before the query was sent.
    fn ask(&mut self, node: &NodeInfo, map: &Map) -> Result<(MapNews, Duration), Miss> {
        let stream = match self.streams.entry(node.id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(open(node, &self.options, map.patience())?),
        };
        let asked = now();
        exchange(stream, map).map(|news| (news, asked)).map_err(|why| {
            tracing::debug!("the node at {} does not confirm the map: {why}", node.address);
            // A late answer would pass for that of the next query, and its lease would be too long.
            self.streams.remove(&node.id);
            Miss::ForNow
        })
    }

    /// No node has helped, so it reads etcd, and pauses.
    fn end_round(&mut self, map: &Map, need: Need) {
        let (pause, has_candidates) = (map.renewal_pause(), self.follower.has_candidates(map));
        if !has_candidates || self.follower.knows_old_node() || self.next_read <= Instant::now() {
            self.postpone_read(map);
            self.etcd.read(&self.cluster, |failures| match need {
                Need::HasLoss => pause * (1 << MOST_DOUBLINGS),
                Need::InUse if failures > 0 && has_candidates => {
                    pause * (1 << failures.min(MOST_DOUBLINGS))
                }
                Need::InUse => Duration::ZERO,
            });
        }
        thread::sleep(LEAST_ROUND_PAUSE);
        // Where etcd is the only source, a stalled call has it read sooner.
        let is_over =
            |it: Arc<ClusterClient>| !has_candidates && it.is_hurried.swap(false, Relaxed);
        while let Some(left) = pause.checked_sub(self.round_began.elapsed())
            && !self.cluster.upgrade().is_none_or(is_over)
        {
            thread::park_timeout(left);
        }
        self.round_began = Instant::now();
    }

    /// Nodes that stop helping are most often busy, or waiting for etcd. A fleet that fell back on etcd
    /// at once would keep them waiting, so each client reads seldom, and at a time of its own.
    fn postpone_read(&mut self, map: &Map) {
        let longest = map.renewal_pause() * (1 << MOST_DOUBLINGS);
        self.next_read = Instant::now() + Backoff::new(longest, longest).next();
    }
}

/// Whether it has a session with a node of wire protocol 1. That node fences the session at a change
/// of map, unless the client learns of the change and closes it.
fn has_old_session(routes: &Routes) -> bool {
    (0..routes.replicas.len()).filter_map(|it| routes.client(it)).any(|it| !it.can_change_maps())
}

fn open(node: &NodeInfo, options: &Options, limit: Duration) -> Result<Stream, Miss> {
    let opened =
        reach(
            &node.address,
            options,
            &mut Deadline::after(limit),
            |peer, deadline| match wire::open(peer, &Opening::Maps, deadline) {
                Err(OpenError::Wire(WireError::TooOld { .. })) => Ok(None),
                result => result.map(|(stream, ())| Some(stream)),
            },
        );
    let opened = opened.inspect_err(|why| tracing::debug!("cannot follow the map: {why}"));
    opened.map_err(|_| Miss::ForNow)?.1.ok_or(Miss::TooOld)
}

fn exchange(stream: &Stream, map: &Map) -> Result<MapNews, OpenError> {
    let (mut bytes, deadline) = (Vec::new(), &mut Deadline::after(map.patience()));
    encode_frame(&map.query(), &mut bytes);
    stream.send_all(&bytes, deadline)?;
    bytes.clear();
    let mut scratch = [0; 8 << 10];
    loop {
        let count = stream.receive_some(&mut scratch, deadline)?;
        bytes.extend_from_slice(&scratch[..count]);
        if let Some(news) = take_frame(&mut bytes, MAX_FRAME_BYTES)? {
            return Ok(news);
        }
    }
}
