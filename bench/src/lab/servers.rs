//! Starts nodes, Valkey and memcached, on loopback or on a Unix socket.

use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::unix::net::UnixStream,
    process::{Command, Stdio},
    rc::Rc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use fabric::Deadline;
use kv_client::{Client, NodeStats};
use layouts::control::Opening;
use tempfile::TempDir;

use super::{
    process::{Process, sibling},
    rounds::Lab,
};

const PATIENCE: Duration = Duration::from_secs(30);

pub struct Server {
    /// Its name for `ycsb --db`.
    pub db: &'static str,
    /// `HOST:PORT`, or the path of a socket.
    pub address: String,
    process: Process,
    _folder: Option<TempDir>,
}

impl Lab<'_> {
    /// A FarKV node. `flags` are more of `kv-server`'s.
    pub fn node(&self, bytes: u64, flags: &str) -> Result<Rc<Server>> {
        self.node_of_format(2, bytes, flags)
    }

    pub fn node_of_format(&self, format: u32, bytes: u64, flags: &str) -> Result<Rc<Server>> {
        let flags =
            format!("--listen 127.0.0.1:0 --log warn --format {format} --size {bytes} {flags}");
        let (server, ready) = start("kv-server", &flags)?;
        self.huge_pages.set(self.huge_pages.get() && ready.contains("huge-pages=yes"));
        Ok(server)
    }

    /// Like Valkey, it serves its connections on one thread.
    pub fn gateway(&self, node: &Server) -> Result<Rc<Server>> {
        let flags =
            format!("--listen 127.0.0.1:0 --log warn --threads 1 --server {}", node.address);
        Ok(start("kv-gateway", &flags)?.0)
    }

    /// Valkey, with nothing saved. One connection has no use for its I/O threads.
    pub fn valkey(&self, transport: &str) -> Result<Rc<Server>> {
        self.valkey_with(transport, &[])
    }

    pub fn valkey_with(&self, transport: &str, flags: &[&str]) -> Result<Rc<Server>> {
        let program = &self.arguments.valkey;
        let mut command = Command::new(program);
        command.args(["--save", "", "--appendonly", "no", "--loglevel", "warning"]);
        command.args(["--bind", "127.0.0.1", "--disable-thp", "no"]).args(flags);
        command.envs(["MALLOC_CONF", "JE_MALLOC_CONF"].map(|name| (name, "thp:always")));
        if program.ends_with("valkey-server") {
            command.args(["--prefetch-batch-max-size", "32"]);
        }
        listen("valkey", command, transport, ["--port", "--unixsocket"])
    }

    /// memcached, with room for all the records, and no upkeep that only eviction needs.
    pub fn memcached(&self, transport: &str) -> Result<Rc<Server>> {
        let megabytes = self.data.node_bytes(25) >> 20;
        let hash_power = self.data.records.ilog2() + 2;
        let flags = format!(
            "-u root -t 1 -R 1000 -M -C -L -m {megabytes} \
             -o hashpower={hash_power},hash_algorithm=xxh3,no_lru_crawler,no_lru_maintainer"
        );
        let mut command = Command::new("memcached");
        command.args(flags.split(' '));
        if transport == "tcp" {
            command.args(["-l", "127.0.0.1"]);
        }
        listen("memcached", command, transport, ["-p", "-s"])
    }
}

/// Starts one of FarKV's programs. Also returns its ready line.
fn start(program: &str, flags: &str) -> Result<(Rc<Server>, String)> {
    let mut command = Command::new(sibling(program)?);
    let mut process =
        Process::start(command.args(flags.split_whitespace()).stdout(Stdio::piped()))?;
    let mut ready = String::new();
    BufReader::new(process.0.stdout.as_mut().expect("it is piped")).read_line(&mut ready)?;
    let address = ready.split(' ').find_map(|word| word.strip_prefix("address="));
    let address = address.with_context(|| format!("{program} did not start"))?.to_owned();
    Ok((Rc::new(Server { db: "farkv", address, process, _folder: None }), ready))
}

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// Starts a peer on `tcp` or `unix`, and waits until it takes a connection.
fn listen(
    db: &'static str,
    mut command: Command,
    transport: &str,
    [port_flag, socket_flag]: [&str; 2],
) -> Result<Rc<Server>> {
    let folder = TempDir::new()?;
    let address = if transport == "tcp" {
        let port = free_port()?;
        command.args([port_flag, &port.to_string()]);
        format!("127.0.0.1:{port}")
    } else {
        let socket = folder.path().join("socket").display().to_string();
        command.args([port_flag, "0", socket_flag, &socket]);
        socket
    };
    let mut process = Process::start(command.current_dir(&folder).stdout(Stdio::null()))?;
    let began = Instant::now();
    while match transport {
        "tcp" => TcpStream::connect(&address).is_err(),
        _ => UnixStream::connect(&address).is_err(),
    } {
        if let Some(status) = process.0.try_wait()? {
            bail!("{command:?} ended with {status}");
        }
        ensure!(began.elapsed() < PATIENCE, "{db} does not listen at {address}");
        thread::sleep(Duration::from_millis(10));
    }
    Ok(Rc::new(Server { db, address, process, _folder: Some(folder) }))
}

impl Server {
    pub fn socket_address(&self) -> Result<SocketAddr> {
        Ok(self.address.parse()?)
    }

    pub fn node_stats(&self) -> Result<NodeStats> {
        let deadline = &mut Deadline::after(PATIENCE);
        Ok(fabric::control::open(&self.socket_address()?.into(), &Opening::Stats, deadline)?.1)
    }

    /// A node's live records and index, in bytes.
    pub fn live_bytes(&self) -> Result<f64> {
        let stats = Client::connect(&self.address)?.stats()?;
        Ok((stats.live_bytes + stats.index_bytes) as f64)
    }

    /// The first line of the answer of a Valkey on TCP.
    pub fn ask(&self, command: &str) -> Result<String> {
        let mut stream = TcpStream::connect(&self.address)?;
        stream.set_read_timeout(Some(10 * PATIENCE))?;
        stream.write_all(format!("{command}\r\n").as_bytes())?;
        Ok(BufReader::new(stream).lines().next().context("it did not answer")??)
    }

    /// What a Valkey on TCP says that it uses.
    pub fn used_memory(&self) -> Result<f64> {
        let mut stream = TcpStream::connect(&self.address)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(b"INFO memory\r\n")?;
        for line in BufReader::new(stream).lines() {
            if let Some(bytes) = line?.strip_prefix("used_memory:") {
                return Ok(bytes.parse()?);
            }
        }
        bail!("process {} did not report used_memory", self.process.0.id())
    }
}
