//! Authentication: the node's tokens and its TLS identity, and which access a client's proof gives.

use std::net::SocketAddr;

use fabric::{
    control::{Identity, Token},
    fork,
};
use layouts::control::Access;

use super::listeners::ListenerKind;
use crate::{Error, config::Network};

#[derive(Debug)]
pub struct Auth {
    tokens: Vec<(Access, Token)>,
    /// The only token that [`ListenerKind::Own`] accepts.
    pub own: Token,
    pub identity: Option<Identity>,
    pub max_clients: usize,
    /// The identity of the store, if it is part of a cluster.
    pub member: Option<u64>,
}

impl Auth {
    /// Reads the secrets. Returns also the addresses that it may listen at.
    pub fn new(network: &Network) -> Result<(Self, Vec<SocketAddr>), Error> {
        let mut tokens = network.tokens.clone();
        for (access, path) in &network.token_files {
            let unreadable =
                |why| Error::Setting(format!("cannot read tokens from {path:?}: {why}"));
            tokens.extend(
                Token::read_all(path).map_err(unreadable)?.into_iter().map(|it| (*access, it)),
            );
        }
        let proofs =
            |kind| tokens.iter().filter(move |it| it.0 == kind).map(|it| it.1.prove(&[0; 16]));
        let writers: std::collections::HashSet<_> = proofs(Access::Write).collect();
        if proofs(Access::Read).any(|it| writers.contains(&it)) {
            return Err(Error::Setting(
                "a token for reading is also one for writing; make another".into(),
            ));
        }
        let addresses = fork::socket_addresses(network.listen_address()?.for_resolver())
            .map_err(|cause| Error::Listen { address: network.listen.clone(), cause })?;
        if tokens.is_empty()
            && !network.is_insecure
            && addresses.iter().any(|it| !it.ip().to_canonical().is_loopback())
        {
            return Err(Error::Setting(format!(
                "at {:?} anyone on the network could read or damage the store; give --token-file, or --insecure",
                network.listen
            )));
        }
        let identity =
            network.tls.as_ref().map(|(chain, key)| Identity::read(chain, key)).transpose();
        let identity = identity.map_err(|why| Error::Setting(why.to_string()))?;
        Ok((
            Self {
                tokens,
                own: Token::random(),
                identity,
                max_clients: network.max_clients,
                member: None,
            },
            addresses,
        ))
    }

    /// What the node's own client proves to the other nodes of its cluster.
    #[cfg(feature = "cluster")]
    pub fn write_token(&self) -> Option<Token> {
        self.tokens.iter().find(|it| it.0 == Access::Write).map(|it| it.1.clone())
    }

    pub fn has_readers(&self) -> bool {
        self.tokens.iter().any(|it| it.0 == Access::Read)
    }

    pub fn authenticate(
        &self,
        via: ListenerKind,
        nonce: &[u8; 16],
        proof: Option<[u8; 32]>,
    ) -> Result<Access, &'static str> {
        if via != ListenerKind::Own && self.tokens.is_empty() {
            return Ok(Access::Write);
        }
        let proof = proof.ok_or("the node needs a token; give --token-file, or set FARKV_TOKEN")?;
        let access = match via {
            ListenerKind::Own => self.own.is_proved(nonce, &proof).then_some(Access::Write),
            _ => self.tokens.iter().find(|it| it.1.is_proved(nonce, &proof)).map(|it| it.0),
        };
        access
            .ok_or("the token is wrong; use one from the node's --token-file or --read-token-file")
    }
}
