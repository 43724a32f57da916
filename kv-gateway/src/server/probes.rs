//! /metrics, /alive and /ready.

use std::{
    io,
    net::TcpListener,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use fabric::{Deadline, control::Stream};
use kv_client::{Client, Error};
use kv_server::program::http::{self, Request};

use super::spawn;
use crate::gateway::Gateway;

/// A silent connection takes one of them for [`PATIENCE`].
const THREADS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(2);

pub fn serve(listener: TcpListener, gateway: &Arc<Gateway>) -> io::Result<()> {
    for _ in 0..THREADS {
        let (listener, gateway) = (listener.try_clone()?, Arc::downgrade(gateway));
        spawn("probes", move || {
            for socket in listener.incoming() {
                if socket.and_then(Stream::new).and_then(|it| answer(&it, &gateway)).is_err() {
                    thread::sleep(Duration::from_millis(20));
                }
            }
        })?;
    }
    Ok(())
}

fn answer(stream: &Stream, gateway: &Weak<Gateway>) -> io::Result<()> {
    let (mut input, mut room, mut deadline) = (Vec::new(), [0; 4096], Deadline::after(PATIENCE));
    let request = loop {
        let bytes = stream.receive_some(&mut room, &mut deadline)?;
        input.extend(&room[..bytes]);
        if let Some(request) = http::take_request(&mut input) {
            break request;
        }
    };
    let Some(gateway) = gateway.upgrade() else { return Ok(()) };
    let (status, body) = match request {
        Request::Metrics => ("200 OK", gateway.metrics_page()),
        Request::Alive => ("200 OK", "alive\n".to_owned()),
        Request::Ready => match check_ready(&gateway) {
            Ok(()) => ("200 OK", "ready\n".to_owned()),
            Err(error) => ("503 Service Unavailable", format!("not ready: {error}\n")),
        },
        Request::Wrong(status) => (status, String::new()),
    };
    stream.send_all(&http::response(status, &body), &mut Deadline::after(PATIENCE))
}

/// The store must be ready, and must still take this gateway's token.
fn check_ready(gateway: &Gateway) -> Result<(), Error> {
    Client::check_ready(&gateway.store, &gateway.options.clone().timeout(PATIENCE))?;
    gateway.client.with_timeout(PATIENCE).contains("kv-gateway: /ready").map(drop)
}
