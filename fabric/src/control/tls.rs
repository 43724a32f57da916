//! TLS 1.3 on a socket that never blocks.

use std::{
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write},
    path::Path,
    sync::Arc,
};

use rustls::{
    ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};

use super::{
    read_text,
    stream::{Plain, closed, nothing_yet},
};

/// All of one kind in a PEM file, however it was saved, and never none.
pub fn pem<T: PemObject>(path: &Path, what: &str) -> io::Result<Vec<T>> {
    let failed = |why| io::Error::other(format!("cannot read {what} from {path:?}: {why}"));
    let text = read_text(path).map_err(|error| failed(error.to_string()))?;
    let text: String = text.lines().flat_map(|line| [line.trim(), "\n"]).collect();
    // The parser's own errors may quote a line, which could be part of a key.
    let all = T::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    all.filter(|it| !it.is_empty()).ok_or_else(|| failed("it has none in PEM".to_owned()))
}

/// The authorities that a client trusts.
#[derive(Clone, Debug)]
pub struct Trust(Arc<ClientConfig>);

impl Trust {
    /// Reads their certificates.
    pub fn read(path: &Path) -> io::Result<Self> {
        let mut roots = RootCertStore::empty();
        for certificate in pem::<CertificateDer<'_>>(path, "a certificate")? {
            roots
                .add(certificate)
                .map_err(|why| io::Error::other(format!("in {path:?}: {why}")))?;
        }
        let builder = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions();
        Ok(Self(
            builder
                .map_err(io::Error::other)?
                .with_root_certificates(roots)
                .with_no_client_auth()
                .into(),
        ))
    }

    pub(super) fn begin(&self, name: &str) -> io::Result<Tls> {
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        Ok(Tls::new(ClientConnection::new(self.0.clone(), name).map_err(io::Error::other)?.into()))
    }
}

/// A node's certificate and key.
#[derive(Clone, Debug)]
pub struct Identity(Arc<ServerConfig>);

impl Identity {
    /// Reads a chain of certificates, and the key of the first.
    pub fn read(chain: &Path, key: &Path) -> io::Result<Self> {
        let (certificates, mut keys) =
            (pem(chain, "a certificate")?, pem::<PrivateKeyDer<'_>>(key, "a private key")?);
        let builder = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions();
        let config = builder
            .map_err(io::Error::other)?
            .with_no_client_auth()
            .with_single_cert(certificates, keys.remove(0));
        let mut config = config
            .map_err(|why| io::Error::other(format!("cannot use {key:?} with {chain:?}: {why}")))?;
        // A lane takes any byte on the connection that set it up as the end.
        config.send_tls13_tickets = 0;
        Ok(Self(config.into()))
    }

    pub(super) fn begin(&self) -> io::Result<Tls> {
        Ok(Tls::new(ServerConnection::new(self.0.clone()).map_err(io::Error::other)?.into()))
    }
}

#[derive(Debug)]
pub(super) struct Tls {
    connection: Connection,
    /// Bytes that are encrypted and not all sent. The caller is not told of them until they are.
    taken: usize,
}

impl Tls {
    fn new(connection: Connection) -> Self {
        Self { connection, taken: 0 }
    }

    pub fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    pub fn has_unread(&self) -> bool {
        !self.connection.wants_read() && !self.is_handshaking()
    }

    /// Says whether that was all.
    fn write_queued(&mut self, mut socket: Plain<'_>) -> io::Result<bool> {
        while self.connection.wants_write() {
            if self.connection.write_tls(&mut socket).or_else(nothing_yet)? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn send(&mut self, socket: Plain<'_>, data: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.taken == 0 && self.write_queued(socket)? {
            self.taken = self.connection.writer().write_vectored(data)?;
        }
        Ok(if self.write_queued(socket)? { std::mem::take(&mut self.taken) } else { 0 })
    }

    pub fn receive(
        &mut self,
        mut socket: Plain<'_>,
        room: &mut [IoSliceMut<'_>],
    ) -> io::Result<usize> {
        let mut filled = 0;
        for mut part in room.iter_mut().map(|it| &mut **it) {
            while !part.is_empty() {
                match self.connection.reader().read(part) {
                    Ok(0) | Err(_) if filled > 0 => return Ok(filled),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        if !self.advance(&mut socket)? {
                            return Ok(0);
                        }
                    }
                    Ok(0) | Err(_) => return Err(closed()),
                    Ok(bytes) => (part, filled) = (&mut part[bytes..], filled + bytes),
                }
            }
        }
        Ok(filled)
    }

    /// Takes in what has come, and sends what the handshake needs. Says whether anything had come.
    pub fn advance(&mut self, socket: &mut Plain<'_>) -> io::Result<bool> {
        let has_come = match self.connection.read_tls(socket) {
            Ok(0) => return Err(closed()),
            read => read.or_else(nothing_yet)? > 0,
        };
        let processed = self.connection.process_new_packets();
        let written = self.write_queued(*socket);
        processed
            .map_err(|why| io::Error::new(ErrorKind::InvalidData, format!("TLS failed: {why}")))?;
        written.map(|_| has_come)
    }
}
