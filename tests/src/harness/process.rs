//! A child process that is talked to in lines.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::{PATIENCE, eventually};

/// A running program. Dropping it ends the program.
#[derive(Debug)]
pub struct Process {
    child: Child,
    name: String,
    lines: Receiver<String>,
    last_signal: Signal,
}

impl Process {
    /// Starts a command. Its standard error is this process's.
    pub fn start(command: &mut Command) -> Result<Self> {
        let name = format!("{command:?}");
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.with_context(|| format!("cannot start {name}"))?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, name, lines, last_signal: Signal::KILL })
    }

    /// Has it dropped with SIGTERM, for a script that must end its own children.
    pub fn ended_gently(mut self) -> Self {
        self.last_signal = Signal::TERM;
        self
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The memory that it has in use and shares with nobody. A node's region is not part of that.
    pub fn own_memory(&self) -> Result<ByteSize> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let kib = status
            .lines()
            .find_map(|it| it.strip_prefix("RssAnon:")?.trim_end_matches("kB").trim().parse().ok());
        kib.map(ByteSize::kib).context("the kernel does not say")
    }

    /// The next line that it prints.
    pub fn line(&self) -> Result<String> {
        self.lines.recv_timeout(PATIENCE).with_context(|| format!("no line from {}", self.name))
    }

    /// The lines that it has printed and that nobody has taken, without waiting.
    pub fn lines_so_far(&self) -> impl Iterator<Item = String> {
        self.lines.try_iter()
    }

    /// Sends it a line.
    pub fn tell(&mut self, line: &str) -> Result<()> {
        let input = self.child.stdin.as_mut().context("its input is closed")?;
        Ok(input.write_all(format!("{line}\n").as_bytes())?)
    }

    /// Sends it a line, and waits for one.
    pub fn ask(&mut self, line: &str) -> Result<String> {
        self.tell(line)?;
        self.line()
    }

    /// Sends it a signal. It is an error if it has ended.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Until it has been waited for, its id can be no other process's.
        let ended = self.child.try_wait()?;
        ensure!(ended.is_none(), "{} has ended: {ended:?}", self.name);
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Sends SIGSTOP, and waits until all of its threads have stopped.
    pub fn stop(&mut self) -> Result<()> {
        self.signal(Signal::STOP)?;
        let changes = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(Pid::from_child(&self.child)), changes)?;
        ensure!(status.is_some_and(|it| it.stopped()), "{} has ended", self.name);
        Ok(())
    }

    /// Sends SIGCONT.
    pub fn resume(&mut self) -> Result<()> {
        self.signal(Signal::CONT)
    }

    /// Sends SIGKILL, and waits for its end.
    pub fn kill(&mut self) -> Result<()> {
        self.signal(Signal::KILL)?;
        Ok(self.child.wait().map(drop)?)
    }

    /// Closes its input, and waits for it to end by itself.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        self.child.stdin = None;
        eventually(&format!("{} ends", self.name), || Ok(self.child.try_wait()?.is_some()))?;
        Ok(self.child.wait()?)
    }

    /// Like [`Process::wait`], and the end must be a success.
    pub fn finish(&mut self) -> Result<()> {
        let status = self.wait()?;
        ensure!(status.success(), "{} ended with {status}", self.name);
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.signal(self.last_signal);
        _ = self.child.wait();
    }
}
