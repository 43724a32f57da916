//! The commands with which a client sets its connection up.

use std::time::SystemTime;

use super::{
    Fault, Outcome, Session, fault::SYNTAX, introspection::REDIS_VERSION, keys::check_database,
};
use crate::{
    passwords::Access,
    peers::Peer,
    resp::{Args, Protocol, Reply, parse_integer},
};

const MOST_NAME_BYTES: usize = 1024;

pub fn ping(args: Args<'_>) -> Outcome {
    match args.count() {
        1 => Ok(Reply::Status("PONG".into())),
        2 => echo(args),
        _ => Err(Fault::arity("ping")),
    }
}

pub fn echo(args: Args<'_>) -> Outcome {
    Ok(Reply::bulk(&args[1]))
}

pub fn time(_: Args<'_>) -> Outcome {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Ok(Reply::Array(
        [now.as_secs(), now.subsec_micros().into()].map(|it| Reply::bulk(it.to_string())).into(),
    ))
}

pub fn select(args: Args<'_>) -> Outcome {
    check_database(&args[1]).map(|()| Reply::OK)
}

/// READONLY and READWRITE, which mean something only in Redis Cluster.
pub fn no_cluster(_: Args<'_>) -> Outcome {
    Ok(Reply::OK)
}

pub fn unwatch(session: &mut Session, _: Args<'_>) -> Outcome {
    session.watch = None;
    Ok(Reply::OK)
}

pub fn reset(session: &mut Session, _: Args<'_>) -> Outcome {
    session.end_transaction();
    (session.protocol, session.access) =
        (Protocol::default(), session.gateway.passwords.at_first());
    with_peer(session, |it| it.name.clear());
    Ok(Reply::Status("RESET".into()))
}

fn log_in(session: &mut Session, user: &[u8], password: &[u8]) -> Outcome {
    match session.gateway.passwords.check(password) {
        access if access != Access::None && user == b"default" => session.access = access,
        _ => {
            session.counters().denials.add_one();
            return Err("WRONGPASS invalid username-password pair or user is disabled.".into());
        }
    }
    Ok(Reply::OK)
}

pub fn auth(session: &mut Session, args: Args<'_>) -> Outcome {
    match args.count() {
        2 if !session.gateway.passwords.are_needed() => {
            Err("ERR AUTH <password> called without any password \
            configured for the default user. Are you sure your configuration is correct?"
                .into())
        }
        2 => log_in(session, b"default", &args[1]),
        3 => log_in(session, &args[1], &args[2]),
        _ => Err(SYNTAX),
    }
}

pub fn hello(session: &mut Session, args: Args<'_>) -> Outcome {
    let protocol = match args.get(1).map(parse_integer) {
        None => session.protocol,
        Some(Some(2)) => Protocol::Resp2,
        Some(Some(3)) => Protocol::Resp3,
        Some(Some(_)) => return Err("NOPROTO unsupported protocol version".into()),
        Some(None) => return Err("ERR Protocol version is not an integer or out of range".into()),
    };
    let (mut login, mut name, mut at) = (None, None, 2);
    while at < args.count() {
        match (args.get(at + 1), args.get(at + 2)) {
            (Some(user), Some(password)) if args.is(at, "auth") => {
                (login, at) = (Some((user, password)), at + 3)
            }
            (Some(it), _) if args.is(at, "setname") => {
                (name, at) = (Some(printable(it, "Client names")?), at + 2)
            }
            _ => return Err(format!("ERR Syntax error in HELLO option '{}'", args.text(at)).into()),
        }
    }
    login.map(|(user, password)| log_in(session, user, password)).transpose()?;
    if session.access == Access::None {
        return Err("NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO \
            <proto> AUTH <user> <pass> option can be used to authenticate the client and select the RESP \
            protocol version at the same time".into());
    }
    name.into_iter().for_each(|name| with_peer(session, |it| it.name = name));
    session.protocol = protocol;
    Ok(Reply::fields([
        ("server", Reply::bulk("farkv")),
        ("version", Reply::bulk(REDIS_VERSION)),
        ("proto", Reply::Integer(protocol as i64)),
        ("id", Reply::Integer(session.id as i64)),
        ("mode", Reply::bulk("standalone")),
        ("role", Reply::bulk("master")),
        ("modules", Reply::Array(Vec::new())),
    ]))
}

fn with_peer<T>(session: &Session, work: impl FnOnce(&mut Peer) -> T) -> T {
    work(
        session
            .gateway
            .peers
            .lock()
            .connected
            .get_mut(&session.id)
            .expect("a session is listed until it ends"),
    )
}

fn printable(name: &[u8], what: &str) -> Result<String, Fault> {
    match name.iter().all(u8::is_ascii_graphic) {
        _ if name.len() > MOST_NAME_BYTES => {
            Err(format!("ERR {what} cannot have over {MOST_NAME_BYTES} bytes.").into())
        }
        true => Ok(String::from_utf8_lossy(name).into_owned()),
        false => {
            Err(format!("ERR {what} cannot contain spaces, newlines or special characters.").into())
        }
    }
}

pub fn client(session: &mut Session, args: Args<'_>) -> Outcome {
    let id = session.id;
    match &*args.text(1).to_lowercase() {
        "id" => return Ok(Reply::Integer(id as i64)),
        "getname" => {
            return Ok(with_peer(session, |it| {
                Reply::optional(Some(&it.name).filter(|it| !it.is_empty()))
            }));
        }
        "info" => return Ok(Reply::Text(with_peer(session, |it| it.describe(id)))),
        "list" => {
            let peers = session.gateway.peers.lock();
            return Ok(Reply::Text(
                peers.connected.iter().map(|(&id, it)| it.describe(id)).collect(),
            ));
        }
        "setname" => printable(&args[2], "Client names")
            .map(|name| with_peer(session, |it| it.name = name))?,
        "setinfo" if args.is(2, "lib-name") => {
            printable(&args[3], &args.text(2))
                .map(|name| with_peer(session, |it| it.library = name))?;
        }
        "setinfo" if args.is(2, "lib-ver") => {
            printable(&args[3], &args.text(2))
                .map(|text| with_peer(session, |it| it.library_version = text))?;
        }
        "setinfo" => return Err(format!("ERR Unrecognized option '{}'", args.text(2)).into()),
        "no-evict" if !args.is(2, "on") && !args.is(2, "off") => return Err(SYNTAX),
        // NO-EVICT and CAPA concern nothing that the gateway does.
        _ => {}
    }
    Ok(Reply::OK)
}
