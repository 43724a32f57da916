//! A rate limiter that any number of servers share.
//!
//! ```sh
//! yes alice | head -5 | cargo run -p kv-client --example rate_limiter -- 127.0.0.1:7420 3 60
//! ```
//!
//! It reads a user's name a line, and allows each user 3 requests in 60 seconds.

use std::{env, io, time::Duration};

use anyhow::{Result, bail};
use kv_client::{Client, Error};

#[derive(Debug, PartialEq)]
enum Verdict {
    Allow,
    RetryIn(Duration),
}

struct Limiter {
    client: Client,
    limit: i64,
    window: Duration,
}

impl Limiter {
    fn check(&self, user: &str) -> Result<Verdict, Error> {
        let key = format!("rate:{user}");
        if self.client.increment_within(&key, 1, self.window)? <= self.limit {
            return Ok(Verdict::Allow);
        }
        let left = self.client.metadata(&key)?.and_then(|it| it.ttl());
        Ok(Verdict::RetryIn(left.unwrap_or_default()))
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [server, limit, seconds] = &arguments[..] else {
        bail!("usage: rate_limiter HOST:PORT LIMIT SECONDS");
    };
    let (limit, window) = (limit.parse()?, Duration::try_from_secs_f64(seconds.parse()?)?);
    let limiter = Limiter { client: Client::connect(server)?, limit, window };
    for user in io::stdin().lines() {
        match limiter.check(&user?)? {
            Verdict::Allow => println!("allow"),
            Verdict::RetryIn(time) => println!("retry in {time:.1?}"),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{thread, time::Instant};

    use kv_server::{Config, Server};

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn node() -> Result<Server> {
        Ok(Server::start(Config::new(16 << 20).listen("127.0.0.1:0").lease(HOUR))?)
    }

    #[test]
    fn servers_together_allow_exactly_the_limit() -> Result<()> {
        let node = node()?;
        let serve = || {
            let client = Client::connect(node.address()).unwrap();
            let limiter = Limiter { client, limit: 100, window: HOUR };
            (0..100).filter(|_| limiter.check("alice").unwrap() == Verdict::Allow).count()
        };
        let allowed = thread::scope(|it| [(); 4].map(|()| it.spawn(serve)).map(|it| it.join()));
        assert_eq!(allowed.into_iter().flatten().sum::<usize>(), 100);
        Ok(())
    }

    #[test]
    fn a_user_who_keeps_asking_is_let_in_again() -> Result<()> {
        let (node, window, began) = (node()?, Duration::from_millis(200), Instant::now());
        let limiter = Limiter { client: Client::connect(node.address())?, limit: 1, window };
        while limiter.check("alice")? == Verdict::Allow {}
        while limiter.check("alice")? != Verdict::Allow {
            assert!(began.elapsed() < Duration::from_secs(120), "the window never ended");
        }
        Ok(())
    }
}
