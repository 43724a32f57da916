//! The same calls, made through a gateway. A conditional write is made in each way that Redis has.

use anyhow::{Result, bail};

use super::{Event, Recorder, Request, Response, decode, encode, now};
use crate::{
    data,
    harness::{Frame, Resp},
};

const SWAP: &str =
    "if redis.call('get', KEYS[1]) == ARGV[1] then return redis.call('set', KEYS[1], ARGV[2]) end";
const COUNT: &str =
    "local sum = (redis.call('get', KEYS[1]) or 0) + 1 redis.call('set', KEYS[1], sum) return sum";

impl Recorder {
    /// Makes one call. Returns the number that it read, or fails once the connection has ended.
    pub fn call_gateway(
        &mut self,
        resp: &mut Resp,
        key: u64,
        request: Request,
    ) -> Result<Result<Option<u64>>> {
        self.log(&Event::Called(now(), vec![(key, request)]))?;
        let reply = send(resp, data::key(key).as_bytes(), request);
        let (returned, mut read) = (now(), None);
        let response = match (&reply, request) {
            (Err(_), _) => Response::Unknown,
            (Ok(it), _) if it.bytes.starts_with(b"TRYAGAIN") => Response::NotApplied,
            (Ok(it), _) if it.mark == b'-' => bail!("{request:?} came to {it}"),
            (Ok(it), Request::Get | Request::Increment) => {
                read = (it.bytes != b"-1").then(|| decode(&it.bytes)).transpose()?;
                Response::Number(read)
            }
            (Ok(it), _) => Response::Changed(it.bytes != b"-1" && it.bytes != b"0"),
        };
        self.log(&Event::Returned(returned, vec![response]))?;
        Ok(reply.map(|_| read))
    }
}

fn send(resp: &mut Resp, key: &[u8], request: Request) -> Result<Frame> {
    let mut call = |words: &[&[u8]]| resp.call(words);
    match (request, fastrand::u8(..3)) {
        (Request::Get, 0) => call(&[b"GETEX", key]),
        (Request::Get, _) => call(&[b"GET", key]),
        (Request::Put(new), 0) => call(&[b"SET", key, &encode(new), b"KEEPTTL"]),
        (Request::Put(new), _) => call(&[b"SET", key, &encode(new)]),
        (Request::PutIfAbsent(new), _) => call(&[b"SETNX", key, &encode(new)]),
        (Request::Delete, _) => call(&[b"DEL", key]),
        (Request::DeleteVersion { old, .. }, _) => call(&[b"DELIFEQ", key, &encode(old)]),
        (Request::Increment, 0) => call(&[b"EVAL", COUNT.as_bytes(), b"1", key]),
        (Request::Increment, _) => call(&[b"INCR", key]),
        (Request::Swap { old, new, .. }, 0) => {
            call(&[b"SET", key, &encode(new), b"IFEQ", &encode(old)])
        }
        (Request::Swap { old, new, .. }, 1) => {
            call(&[b"EVAL", SWAP.as_bytes(), b"1", key, &encode(old), &encode(new)])
        }
        (Request::Swap { old, new, .. }, _) => loop {
            let (watched, found) = (call(&[b"WATCH", key])?, call(&[b"GET", key])?);
            if watched.mark == b'-' || found.bytes != encode(old) {
                call(&[b"UNWATCH"])?;
                let refused = Frame { mark: b':', bytes: b"0".into(), items: Vec::new() };
                return Ok([watched, found]
                    .into_iter()
                    .find(|it| it.mark == b'-')
                    .unwrap_or(refused));
            }
            call(&[b"MULTI"]).and(call(&[b"SET", key, &encode(new)]))?;
            // A write that came just before the GET also makes EXEC refuse.
            match call(&[b"EXEC"])? {
                it if it.bytes == b"-1" => {}
                it => return Ok(it),
            }
        },
    }
}
