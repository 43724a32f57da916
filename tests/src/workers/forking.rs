//! A worker that forks. It has a process to itself, so its children inherit nothing of other tests.

use std::{
    collections::BTreeSet,
    fs, io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    pin::pin,
    process,
    sync::{
        Barrier,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    thread,
};

use anyhow::{Result, bail, ensure};
use fork::Fork;
use kv_client::{AsyncClient, Call, Client, Error, Replies};
use kv_server::{Config, Server};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Signal, set_parent_process_death_signal},
};

use crate::harness::{PATIENCE, Target};

/// Answers each of these lines with a line.
///
/// | Line | Does | Answer |
/// |---|---|---|
/// | `serve FOLDER` | Starts a node with its region and its socket there | Its address |
/// | `stop` | Stops that node | `done` |
/// | `idle` | Forks a child that does nothing until this worker's input is closed | The child's id |
/// | `misuse` | Forks a child that uses and drops all that it inherits, and connects anew | `done` |
/// | `storm COUNT` | Forks so many children that connect, while other threads connect | `done` |
pub fn obey(client: Client, target: &Target) -> Result<()> {
    let mut node = None;
    println!("ready");
    for line in io::stdin().lines() {
        let done = |()| "done".to_owned();
        let answer = match line?.split(' ').collect::<Vec<_>>()[..] {
            ["serve", folder] => node.insert(serve(folder.as_ref(), target)?).address().to_string(),
            ["stop"] => done(node.take().map_or(Ok(()), Server::stop)?),
            ["idle"] => idle(&client)?.to_string(),
            ["misuse"] => done(misuse(target, &mut node)?),
            ["storm", count] => done(storm(target, count.parse()?)?),
            ref other => bail!("{other:?} is no order"),
        };
        println!("{answer}");
    }
    Ok(())
}

fn serve(folder: &Path, target: &Target) -> Result<Server> {
    let config = Config::new(4 << 20).listen("127.0.0.1:0").lease(30 * PATIENCE);
    let config = config.region(folder.join("region")).socket(folder.join("socket"));
    Ok(Server::start(config.transports(&[target.transport]))?)
}

/// Returns the child's id, in the parent alone.
fn fork(child: impl FnOnce() -> Result<()>) -> Result<i32> {
    let Fork::Parent(id) = fork::fork()? else {
        let outcome = catch_unwind(AssertUnwindSafe(child));
        let failure = outcome.map(|it| it.inspect_err(|why| eprintln!("in a child: {why:#}")));
        process::exit(if matches!(failure, Ok(Ok(()))) { 0 } else { 1 })
    };
    Ok(id)
}

/// A child that hangs ends with this worker, when the test gives up.
pub(super) fn in_child(child: impl FnOnce() -> Result<()>) -> Result<()> {
    let id = fork(|| {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        child()
    })?;
    ensure!(fork::waitpid(id)? == 0, "a child failed");
    Ok(())
}

fn idle(client: &Client) -> Result<i32> {
    client.put("key", "value")?;
    fork(|| Ok(poll(&mut [PollFd::new(&io::stdin(), PollFlags::HUP)], None).map(drop)?))
}

/// What each descriptor of a process is, apart from the standard three.
fn descriptors(process: &str) -> Result<Vec<(u32, String)>> {
    let mut all = Vec::new();
    for entry in fs::read_dir(format!("/proc/{process}/fd"))? {
        let entry = entry?;
        let number = entry.file_name().to_string_lossy().parse()?;
        let file = fs::read_link(entry.path())?.to_string_lossy().into_owned();
        all.extend((number > 2 && !file.starts_with("/proc/")).then_some((number, file)));
    }
    Ok(all)
}

/// Fails if a child has a file, a mapping or a socket of FarKV's, but for the one socket that stands
/// in for them all.
pub fn check_nothing_is_kept(process: &str) -> Result<()> {
    let files = BTreeSet::from_iter(descriptors(process)?.into_iter().map(|it| it.1));
    let maps = fs::read_to_string(format!("/proc/{process}/maps"))?;
    let is_kept = |it: &&str| {
        ["memfd:farkv", "/dev/infiniband", "infinibandevent"].iter().any(|name| it.contains(name))
            || it.ends_with("/region")
    };
    let kept = Vec::from_iter(files.iter().map(String::as_str).chain(maps.lines()).filter(is_kept));
    ensure!(kept.is_empty(), "a child has {kept:?}");
    let sockets = files.iter().filter(|it| it.starts_with("socket:")).count();
    ensure!(sockets == 1, "a child has {files:?}");
    Ok(())
}

fn misuse(target: &Target, node: &mut Option<Server>) -> Result<()> {
    let client = target.client()?;
    let (asynchronous, memory) = (client.clone().into(), client.register(vec![7; 300_000])?);
    client.put("large", &*memory)?;
    // So that the async calls have threads, which the child lacks.
    wait_for(AsyncClient::run(&asynchronous, |it| it.increment("count", 1)))?;
    let numbers = |all: Vec<(u32, String)>| Vec::from_iter(all.into_iter().map(|it| it.0));
    let (owned, scan) = (numbers(descriptors("self")?), client.scan(""));
    let mut inherited = Some((client, asynchronous, memory, scan));

    in_child(|| {
        ensure!(numbers(descriptors("self")?) == owned, "a number is free that has an owner");
        let own = target.client()?;
        let (client, asynchronous, memory, mut scan) = inherited.take().expect("it is there");
        let mut replies = Replies::default();
        client.batch(&[Call::put(b"count", b"0"); 100], &mut replies);
        let errors = [
            client.put("count", "0").err(),
            client.put("count", &*memory).err(),
            client.register(vec![0; 8]).err(),
            client.stats().err(),
            client.check().err(),
            client.node_metrics().err(),
            replies.get(99).err().cloned(),
            scan.next().and_then(Result::err),
            wait_for(asynchronous.put("count", "0")).err(),
            wait_for(asynchronous.run(|it| it.delete("count"))).err(),
        ];
        ensure!(errors.iter().all(|it| *it == Some(Error::Inherited)), "{errors:?}");
        ensure!(client.is_inherited() && !own.is_inherited() && scan.next().is_none());
        drop((client, asynchronous, memory, scan, node.take()));
        ensure!(own.increment("count", 1)? == 2);
        Ok(())
    })?;

    let (client, asynchronous, mut memory, scan) = inherited.expect("only the child took it");
    memory.fill(0);
    client.get_into_slices("large", &mut [&mut memory])?;
    ensure!(*memory == [7; 300_000] && wait_for(asynchronous.increment("count", 1))? == 3);
    ensure!(scan.collect::<Result<Vec<_>, _>>()?.len() == 2);
    ensure!(client.metrics().reconnections == 0, "the child ended its parent's session");
    Ok(())
}

fn wait_for<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::yield_now(),
        }
    }
}

fn storm(target: &Target, children: u64) -> Result<()> {
    const THREADS: usize = 2;
    // A name takes the resolver's locks as well.
    let address = target.address.replace("127.0.0.1", "localhost");
    let target = Target { address, ..target.clone() };
    let (started, is_over) = (Barrier::new(THREADS + 1), AtomicBool::new(false));
    let connections = AtomicU64::new(0);
    let connect_again_and_again = || {
        started.wait();
        while !is_over.load(Relaxed) {
            target.client()?.contains("children")?;
            connections.fetch_add(1, Relaxed);
        }
        anyhow::Ok(())
    };
    let child = || {
        check_nothing_is_kept("self")?;
        Ok(target.client()?.increment("children", 1).map(drop)?)
    };
    thread::scope(|scope| {
        let threads = [(); THREADS].map(|()| scope.spawn(connect_again_and_again));
        started.wait();
        let outcome = (0..children).try_for_each(|_| in_child(child));
        is_over.store(true, Relaxed);
        threads.into_iter().try_for_each(|it| it.join().expect("it does not panic")).and(outcome)
    })?;
    ensure!(connections.into_inner() > 0, "no thread connected meanwhile");
    Ok(())
}
