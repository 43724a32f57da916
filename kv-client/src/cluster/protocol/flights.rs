//! The batches that a window has sent to its nodes, and that have not come back.

use std::{future::poll_fn, pin::Pin, task::Poll};

struct Flight<F> {
    node: u16,
    future: Pin<Box<F>>,
    /// Whether the window has gone on without it.
    is_left_behind: bool,
}

pub struct Flights<F>(Vec<Flight<F>>);

impl<F: Future> Flights<F> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn add(&mut self, node: u16, future: F) {
        self.0.push(Flight { node, future: Box::pin(future), is_left_behind: false });
    }

    /// The node of the oldest.
    pub fn first_node(&self) -> Option<u16> {
        self.0.first().map(|it| it.node)
    }

    /// Polls the new ones in turn, until each has ended or its node lags. If there are none, it polls
    /// those that were left behind until one ends.
    ///
    /// A lane suspends once it has posted, and when it is polled again waits only briefly, so no waker
    /// is needed.
    pub async fn land(&mut self, lags: impl Fn(u16) -> bool) -> Vec<F::Output> {
        let (mut landed, has_new) = (Vec::new(), self.0.iter().any(|it| !it.is_left_behind));
        poll_fn(|context| {
            self.0.retain_mut(|it| {
                if has_new && it.is_left_behind {
                    return true;
                }
                let Poll::Ready(output) = it.future.as_mut().poll(context) else {
                    it.is_left_behind = it.is_left_behind || lags(it.node);
                    return true;
                };
                landed.push(output);
                false
            });
            let is_over = match has_new {
                true => self.0.iter().all(|it| it.is_left_behind),
                false => !landed.is_empty() || self.0.is_empty(),
            };
            if is_over { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        landed
    }
}
