//! EVAL and SCRIPT. A script runs on the draft of its one key, and so is atomic.

mod json;
mod sandbox;
mod sources;
mod values;

use std::time::{Duration, Instant};

use kv_client::Draft;

pub use self::sources::Scripts;
use self::{sandbox::Sandbox, sources::Source};
use crate::{
    commands::{Context, Fault, Outcome, Session, Spec, has_only_flush_option},
    passwords::Access,
    resp::{Args, Reply},
};

/// Compiles a script, and keeps it for EVALSHA.
fn load(cx: Context<'_>, text: &[u8]) -> Result<Source, Fault> {
    let source = Source::new(text)?;
    Sandbox::with(&cx.gateway.limits, |it| it.compile(&source))?;
    cx.gateway.scripts.keep(&source);
    Ok(source)
}

/// It may take `time`, and takes what it has used off that.
pub fn eval(
    cx: Context<'_>,
    spec: &Spec,
    args: Args<'_>,
    time: &mut Duration,
    draft: &mut Draft,
) -> Outcome {
    let source = match spec.name.starts_with("evalsha") {
        true => cx.gateway.scripts.find(&args[1]).ok_or("NOSCRIPT No matching script.")?,
        false => load(cx, &args[1])?,
    };
    let bar = if spec.name.ends_with("_ro") || source.only_reads {
        Some("ERR Write commands are not allowed from read-only scripts.")
    } else {
        (!cx.may_write).then_some("NOPERM this password only allows reading, and the script writes")
    };
    let keys = spec.keys(args)?.count();
    let deadline = Instant::now() + *time;
    let outcome = Sandbox::with(&cx.gateway.limits, |it| {
        it.run(&source, (args.after(3), keys), bar, deadline, draft)
    });
    *time = deadline.saturating_duration_since(Instant::now());
    outcome
}

pub fn manage(session: &mut Session, args: Args<'_>) -> Outcome {
    let scripts = &session.gateway.scripts;
    if args.is(1, "load") {
        Ok(Reply::bulk(load(session.context(), &args[2])?.name))
    } else if args.is(1, "exists") {
        Ok(Reply::Array(args.from(2).map(|it| Reply::flag(scripts.find(it).is_some())).collect()))
    } else if session.access != Access::Write {
        Err(Fault::read_only("script|flush"))
    } else if !has_only_flush_option(args.after(1)) {
        Err("ERR SCRIPT FLUSH only support SYNC|ASYNC option".into())
    } else {
        scripts.clear();
        Ok(Reply::OK)
    }
}
