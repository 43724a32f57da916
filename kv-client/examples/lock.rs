//! A lock that a dead holder gives up by itself.
//!
//! ```sh
//! cargo run -p kv-client --example lock -- 127.0.0.1:7420 backup sleep 30
//! ```
//!
//! It runs a command while no other process that names the lock does. A holder that stalls for
//! longer than the lease learns of it only when it next renews, so what the lock guards must bear a
//! brief overlap. Use a store that does not evict.

use std::{env, process::Command, thread, time::Duration};

use anyhow::{Result, bail, ensure};
use kv_client::{Client, Error, Version};

const LEASE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(50);

struct Lock {
    /// Its writes expire after the lease.
    client: Client,
    key: String,
    /// No other holder has it.
    holder: [u8; 16],
    version: Version,
}

impl Lock {
    /// None if another has it.
    fn take(client: &Client, name: &str, lease: Duration) -> Result<Option<Self>, Error> {
        let (client, key) = (client.with_ttl(lease), format!("lock:{name}"));
        let holder = fastrand::u128(..).to_le_bytes();
        let version = match client.put_if_absent(&key, holder) {
            // If it lands later still, it only keeps the lock from everyone for one lease.
            Err(error) if error.may_have_been_applied() => {
                client.get(&key)?.filter(|it| it.value == holder).map(|it| it.version)
            }
            result => result?.applied(),
        };
        Ok(version.map(|version| Self { client, key, holder, version }))
    }

    /// Starts the lease again, and says whether the lock was still held.
    fn renew(&mut self) -> Result<bool, Error> {
        let renewed = self.client.compare_and_swap(&self.key, self.version, self.holder)?.applied();
        self.version = renewed.unwrap_or(self.version);
        Ok(renewed.is_some())
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // If this fails, the lease runs out.
        _ = self.client.delete_version(&self.key, self.version);
    }
}

fn run_alone(client: &Client, name: &str, command: &mut Command) -> Result<()> {
    let mut lock = loop {
        match Lock::take(client, name, LEASE)? {
            Some(lock) => break lock,
            None => thread::sleep(PAUSE),
        }
    };
    let mut child = command.spawn()?;
    while child.try_wait()?.is_none() {
        if lock.renew() != Ok(true) {
            child.kill()?;
            child.wait()?;
            bail!("the lock was lost, so the command was ended");
        }
        thread::sleep(PAUSE);
    }
    ensure!(child.wait()?.success(), "the command failed");
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [server, name, program, rest @ ..] = &arguments[..] else {
        bail!("usage: lock HOST:PORT NAME COMMAND...");
    };
    run_alone(&Client::connect(server)?, name, Command::new(program).args(rest))
}

#[cfg(test)]
mod tests {
    use kv_server::{Config, Server};

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn node() -> Result<Server> {
        Ok(Server::start(Config::new(16 << 20).listen("127.0.0.1:0").lease(HOUR))?)
    }

    #[test]
    fn commands_run_one_at_a_time() -> Result<()> {
        let (node, folder) = (node()?, tempfile::tempdir()?);
        let run = || {
            let mut command = Command::new("sh");
            command.args(["-c", "echo in >>log; sleep 0.1; echo out >>log"]).current_dir(&folder);
            run_alone(&Client::connect(node.address()).unwrap(), "log", &mut command).unwrap();
        };
        thread::scope(|it| _ = [(); 4].map(|()| it.spawn(run)));
        assert_eq!(std::fs::read_to_string(folder.path().join("log"))?, "in\nout\n".repeat(4));
        Ok(())
    }

    #[test]
    fn a_late_holder_neither_renews_nor_frees_the_next_ones_lock() -> Result<()> {
        let node = node()?;
        let client = Client::connect(node.address())?;
        let mut late = Lock::take(&client, "job", PAUSE)?.unwrap();
        thread::sleep(Duration::from_secs(1));
        let mut next = Lock::take(&client, "job", HOUR)?.unwrap();
        assert!(!late.renew()?);
        drop(late);
        assert!(Lock::take(&client, "job", HOUR)?.is_none() && next.renew()?);
        drop(next);
        assert!(Lock::take(&client, "job", HOUR)?.is_some());
        Ok(())
    }
}
