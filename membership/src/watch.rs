//! A watch on a cluster's keys in etcd, which says when to read them again.
//!
//! The hazard: etcd puts no bound on how late a watch may be, and a dead connection looks like a quiet
//! one. So a watch is only a hint. Nothing is taken from its events, no lease rests on its silence,
//! and it ends after [`LIFE`]. Its start counts as a change, which covers the gap since the last.

use std::{
    io::{BufRead, BufReader},
    net::Shutdown,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use serde_json::Value;
use ureq::{RequestBuilder, typestate::WithBody};

use crate::{etcd::Etcd, socket::Opened};

/// The longest that a watch which has failed in silence can hide a change.
const LIFE: Duration = Duration::from_secs(15);

/// A stream of events from one endpoint, read by a thread of its own. Dropping it ends both.
#[derive(Debug)]
pub struct Watch {
    url: String,
    state: Arc<State>,
    opened: Opened,
}

#[derive(Debug, Default)]
struct State {
    has_begun: AtomicBool,
    has_changed: AtomicBool,
    /// Why it ended.
    end: OnceLock<String>,
}

impl Watch {
    pub(crate) fn start(etcd: &Etcd, request: Value, ring: impl Fn() + Send + 'static) -> Self {
        let (state, opened) = (Arc::<State>::default(), Opened::default());
        // Without this header, a member that is cut off from the others keeps the watch open.
        let post =
            etcd.stream("watch", LIFE, opened.clone()).header("Grpc-Metadata-hasleader", "true");
        let own = state.clone();
        let work = move || {
            let why = own.listen(post, &request, &ring).err();
            _ = own.end.set(why.map_or("etcd closed it".into(), |it| it.to_string()));
            ring();
        };
        if let Err(why) =
            fabric::fork::spawn(thread::Builder::new().name("farkv-watch".into()), work)
        {
            _ = state.end.set(why.to_string());
        }
        Self { url: etcd.url().to_owned(), state, opened }
    }

    pub(crate) fn url(&self) -> &str {
        &self.url
    }

    /// Whether the keys may have changed since this was last asked. They always may while the watch
    /// has not begun or has ended, so the caller then polls.
    pub fn take_change(&self) -> bool {
        self.state.has_changed.swap(false, SeqCst)
            || !self.state.has_begun.load(SeqCst)
            || self.has_ended()
    }

    /// Whether it will tell of no more changes.
    pub fn has_ended(&self) -> bool {
        self.state.end.get().is_some()
    }

    /// Why it ended without having begun, if it did.
    pub fn refusal(&self) -> Option<&str> {
        self.state.end.get().filter(|_| !self.state.has_begun.load(SeqCst)).map(|it| &**it)
    }
}

impl State {
    /// The gateway sends each answer as one line of JSON.
    fn listen(
        &self,
        post: RequestBuilder<WithBody>,
        request: &Value,
        ring: &impl Fn(),
    ) -> Result<(), Box<dyn std::error::Error>> {
        let body = post.send(request.to_string())?.into_body();
        for line in BufReader::new(body.into_reader()).lines() {
            let line = line?;
            let answer: Value = serde_json::from_str(&line).unwrap_or_default();
            // A watch that is not allowed is created and cancelled in one answer.
            if !answer["result"].is_object() || answer["result"]["canceled"] == true {
                return Err(format!("etcd answered {line:.300}").escape_debug().to_string().into());
            } else if self.end.get().is_some() {
                break;
            }
            self.has_changed.store(true, SeqCst);
            self.has_begun.store(true, SeqCst);
            ring();
        }
        Ok(())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        _ = self.state.end.set("it was dropped".into());
        self.opened.get().inspect(|it| it.shut(Shutdown::Both));
    }
}
