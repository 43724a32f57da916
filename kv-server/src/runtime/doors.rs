//! The sockets at which a node takes connections.

use std::io::{self, ErrorKind};

use mio::{
    Interest, Registry, Token,
    net::{TcpListener, TcpStream},
};

/// Who connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Door {
    /// Anyone, while the node is open.
    Public,
    /// The node's own client, which loads and saves its snapshot while it is not.
    Own,
}

#[derive(Debug, Default)]
pub struct Doors {
    listeners: Vec<(Door, TcpListener)>,
    /// Connections are queued that could not be accepted.
    pub is_backlogged: bool,
}

impl Doors {
    pub const TOKEN: Token = Token(1);

    pub fn add(
        &mut self,
        door: Door,
        listener: std::net::TcpListener,
        registry: &Registry,
    ) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        // Many clients start together. The kernel lowers this to its own limit.
        rustix::net::listen(&listener, 4096)?;
        let mut listener = TcpListener::from_std(listener);
        registry.register(&mut listener, Self::TOKEN, Interest::READABLE)?;
        self.listeners.push((door, listener));
        Ok(())
    }

    /// Passes on every connection that waits.
    pub fn accept(&mut self, mut take: impl FnMut(Door, TcpStream)) {
        let was_backlogged = std::mem::take(&mut self.is_backlogged);
        for (door, listener) in &self.listeners {
            loop {
                match listener.accept() {
                    Ok((stream, _)) => take(*door, stream),
                    Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) => {
                        if !was_backlogged {
                            tracing::warn!("cannot accept connections for now: {error}");
                        }
                        self.is_backlogged = true;
                        break;
                    }
                }
            }
        }
    }
}
