//! Starts several drivers together, through a few keys in the store itself.
//!
//! Driver 0 writes a random call. Each other driver answers with that call and a random token of
//! its own, and starts when driver 0, having heard from all, writes the token back. Every step is
//! tied to a fresh random number, so keys left by an earlier or a killed run start nobody.

use std::{
    iter, thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};

use crate::{
    config::Share,
    note,
    store::{Call, Reply, Session},
};

const PATIENCE: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(2);

/// Returns once all the drivers have called this.
pub fn meet(session: &mut impl Session, client: Share, stopped: impl Fn() -> bool) -> Result<()> {
    note(format_args!("client {} of {}: waiting for the others", client.index, client.of));
    let began = Instant::now();
    let pause = |awaited: u64| {
        ensure!(!stopped(), "interrupted while waiting for client {awaited}");
        ensure!(
            began.elapsed() < PATIENCE,
            "no start after 10 minutes of waiting for client {awaited}; run every index from 0 to \
             {} with --clients {} and the same --server",
            client.of - 1,
            client.of
        );
        thread::sleep(POLL);
        Ok(())
    };
    let key = |role: &str, index: u64| format!("ycsb:{role}:{index}/{}", client.of).into_bytes();
    // Not from --seed, which a repeated run shares with the last.
    let token = format!("{:032x}", fastrand::u128(..)).into_bytes();

    if client.index == 0 {
        send(session, Call::Put(&key("call", 0), &token))?;
        let mut tokens = Vec::new();
        for index in 1..client.of {
            tokens.push(loop {
                match send(session, Call::Get(&key("answer", index)))?.strip_prefix(&token[..]) {
                    Some(theirs) => break theirs.to_vec(),
                    None => pause(index)?,
                }
            });
        }
        for (index, theirs) in (1..).zip(tokens) {
            send(session, Call::Put(&key("start", index), &theirs))?;
        }
    } else {
        let mut answered = Vec::new();
        while send(session, Call::Get(&key("start", client.index)))? != token {
            let call = send(session, Call::Get(&key("call", 0)))?;
            if call != answered {
                let answer = [&call[..], &token].concat();
                send(session, Call::Put(&key("answer", client.index), &answer))?;
                answered = call;
            }
            pause(0)?;
        }
    }
    Ok(())
}

/// Makes one call, and returns the value read or else nothing.
fn send(session: &mut impl Session, call: Call) -> Result<Vec<u8>> {
    session.execute(iter::once(call));
    match session.reply(0) {
        Reply::Value(value, _) => Ok(value.to_vec()),
        Reply::Failed(cause) => bail!("cannot meet the other clients in the store: {cause}"),
        _ => Ok(Vec::new()),
    }
}
