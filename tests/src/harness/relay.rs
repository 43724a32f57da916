//! Passes a node's TCP connections on, so that a test can watch or delay their bytes.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use anyhow::Result;

use super::Target;

/// Which way some bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// From the client.
    ToNode,
    /// From the node.
    ToClient,
}

/// Returns where clients are to connect. Each connection gets a watcher, which sees bytes before they go on.
pub fn relay<W: Fn(Way, &[u8]) + Send + Sync + 'static>(
    node: &Target,
    watcher: impl Fn() -> W + Send + 'static,
) -> Result<Target> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let target = Target { address: listener.local_addr()?.to_string(), transport: node.transport };
    let address = node.address.clone();
    let pump = |mut from: TcpStream, mut to: TcpStream, way, watch: Arc<W>| {
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = from.read(&mut buffer) {
                watch(way, &buffer[..count]);
                _ = to.write_all(&buffer[..count]);
            }
            to.shutdown(Shutdown::Both)
        });
    };
    thread::spawn(move || -> io::Result<()> {
        loop {
            let (near, far) = (listener.accept()?.0, TcpStream::connect(&address)?);
            let watch = Arc::new(watcher());
            pump(near.try_clone()?, far.try_clone()?, Way::ToNode, watch.clone());
            pump(far, near, Way::ToClient, watch);
        }
    });
    Ok(target)
}
