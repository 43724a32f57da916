//! From a node's address and the client's options to a connection.

use std::{
    io,
    path::{Path, PathBuf},
};

use fabric::{
    Deadline,
    control::{self, BadAddress, HostPort, NODE_PORT, OpenError, Peer, Place, Token, Trust},
};
use layouts::control::WireError::{Incompatible, NotFarKv, TooOld};

use crate::{Error, Options};

/// Does something with whichever of a name's addresses answers first in their order.
pub fn reach<T>(
    address: &str,
    options: &Options,
    deadline: &mut Deadline,
    open: impl Fn(&Peer, &mut Deadline) -> Result<T, OpenError>,
) -> Result<(Peer, T), Error> {
    let unknown =
        |why| Error::not_applied(format_args!("{address:?} is no HOST:PORT of a node: {why}"));
    let (token, trust) = (token(options)?, trust(options)?);
    let (address, host, places) = match socket_path(address) {
        Some(path) => {
            let place = Place::Unix(std::path::absolute(path).map_err(unknown)?);
            (address.to_owned(), String::new(), vec![place])
        }
        None => {
            let node = HostPort::parse(address, NODE_PORT).map_err(explain).map_err(unknown)?;
            let found = Peer::resolve(&node.for_resolver(), deadline).map_err(unknown)?;
            (node.to_string(), node.host, found.into_iter().map(Place::Tcp).collect())
        }
    };
    let mut failure = unknown(io::Error::other("it has no address"));
    for (left, place) in (1..=places.len() as u32).rev().zip(places) {
        // One that drops packets must leave time for the next.
        let mut share = Deadline::after(deadline.remaining().unwrap_or_default() / left);
        let peer =
            Peer { place, token: token.clone(), tls: trust.clone().map(|it| (it, host.clone())) };
        failure = match open(&peer, if left == 1 { &mut *deadline } else { &mut share }) {
            Ok(opened) => return Ok((peer, opened)),
            Err(OpenError::Wire(error @ (Incompatible(_) | TooOld { .. } | NotFarKv))) => {
                return Err(Error::Incompatible(format!("at {address}, {error}").into()));
            }
            Err(OpenError::Denied(why)) => {
                return Err(Error::Denied(format!("at {address}, {why}").into()));
            }
            Err(error @ OpenError::NotReady(_)) => {
                Error::not_applied(format_args!("the node at {address} is {error}"))
            }
            Err(error) => {
                Error::not_applied(format_args!("cannot reach a node at {address}: {error}"))
            }
        };
    }
    Err(failure)
}

fn variable(options: &Options, name: &str) -> Option<PathBuf> {
    control::variable(name).filter(|_| options.reads_environment).map(PathBuf::from)
}

fn token(options: &Options) -> Result<Option<Token>, Error> {
    let read = |path: &Path| match Token::read_all(path) {
        Ok(mut tokens) => Ok(Some(tokens.swap_remove(0))),
        Err(why) => Err(Error::Setting(format!("cannot read a token from {path:?}: {why}").into())),
    };
    match (&options.token, &options.token_file, variable(options, "FARKV_TOKEN")) {
        (Some(token), ..) => Ok(Some(token.clone())),
        (_, Some(path), _) => read(path),
        (_, _, Some(text)) => (text.to_string_lossy().parse().map(Some))
            .map_err(|why| Error::Setting(format!("FARKV_TOKEN cannot be used: {why}").into())),
        _ => variable(options, "FARKV_TOKEN_FILE").map_or(Ok(None), |path| read(&path)),
    }
}

fn trust(options: &Options) -> Result<Option<Trust>, Error> {
    let path = options.tls_ca.clone().or_else(|| variable(options, "FARKV_TLS_CA"));
    path.map(|it| Trust::read(&it))
        .transpose()
        .map_err(|why| Error::Setting(why.to_string().into()))
}

pub(super) fn socket_path(address: &str) -> Option<&str> {
    match address.trim_start() {
        path if path.starts_with(['/', '.']) => Some(path),
        other => {
            other.split_once(':').filter(|it| it.0.eq_ignore_ascii_case("unix")).map(|it| it.1)
        }
    }
}

fn explain(why: BadAddress) -> io::Error {
    let hint = if why == BadAddress::Host { "; a socket's path starts with / or ./" } else { "" };
    io::Error::other(format!("{why}{hint}"))
}
