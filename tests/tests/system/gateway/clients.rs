//! Real clients, unchanged. `scripts/redis-clients` installs those that are not Rust.

use std::{path::Path, process::Command};

use anyhow::Result;
use farkv_tests::harness::{Gateway, programs::output_of};
use redis::{Commands, RedisResult};

#[test]
fn the_redis_crate_works_with_each_protocol() -> Result<()> {
    let gateway = Gateway::alone(&[])?;
    for protocol in ["resp2", "resp3"] {
        let it =
            &mut redis::Client::open(format!("redis://{}/?protocol={protocol}", gateway.address))?
                .get_connection()?;
        it.set_ex::<_, _, ()>("count", 40, 1000)?;
        let (sum,): (i64,) = redis::transaction(it, &["count"], |it, pipe| {
            let old: i64 = it.get("count")?;
            pipe.set("count", old + 1).ignore().incr("count", 1).query(it)
        })?;
        assert_eq!(
            (sum, it.ttl("count")?, it.mget(&["count", "none"])?),
            (42, -1, (42, None::<i64>))
        );
        assert_eq!(it.scan_match("c*")?.collect::<RedisResult<Vec<String>>>()?, ["count"]);
    }
    Ok(())
}

mod outside {
    use super::*;

    fn run(program: &str, script: &str) -> Result<()> {
        let (gateway, folder) =
            (Gateway::alone(&[])?, Path::new(env!("CARGO_MANIFEST_DIR")).join("clients"));
        let output = output_of(
            Command::new(program)
                .arg(folder.join(script))
                .arg(format!("redis://{}", gateway.address)),
        )?;
        assert_eq!(output, "passed\n");
        Ok(())
    }

    #[test]
    #[ignore = "needs what `scripts/test outside` provides"]
    fn redis_py_and_django_work() -> Result<()> {
        run("redis-clients-python", "redis_py.py")
            .and_then(|()| run("redis-clients-python", "django_cache.py"))
    }

    #[test]
    #[ignore = "needs what `scripts/test outside` provides"]
    fn ioredis_and_node_redis_work() -> Result<()> {
        run("node", "node.js")
    }

    #[cfg(feature = "tls")]
    #[test]
    #[ignore = "needs what `scripts/test outside` provides"]
    fn redis_cli_works_in_tls_and_on_a_unix_socket() -> Result<()> {
        let folder = crate::tls::certificates()?;
        std::fs::write(folder.path().join("password"), "secret")?;
        let flags = "--size 16MiB --tls-cert node.pem --tls-key node.key --socket socket --password-file password";
        let gateway = Gateway::run(
            farkv_tests::harness::programs::kv_gateway()
                .args(flags.split(' '))
                .current_dir(&folder),
        )?;
        let cli = |flags: &str, input: &[u8]| {
            crate::Ended::fed(
                Command::new("redis-cli")
                    .env("REDISCLI_AUTH", "secret")
                    .args(flags.split(' '))
                    .current_dir(&folder),
                input,
            )
        };
        let tls = format!("--tls --cacert authority.pem -u redis://{}", gateway.address);
        let large = "v".repeat(3_000_000);
        cli(&format!("{tls} -x SET large"), large.as_bytes())?.is(0, "OK\n");
        cli(&format!("{tls} -3 GET large"), b"")?.is(0, large + "\n");
        let piped = cli(&format!("{tls} --pipe"), "INCR count\r\n".repeat(20_000).as_bytes())?;
        assert!(piped.text().ends_with("errors: 0, replies: 20000\n"), "{piped:?}");
        cli("-s socket", b"GET count\nDEL large\n")?.is(0, "20000\n1\n");
        cli("-s socket --scan", b"")?.is(0, "count\n");
        assert!(cli("-s socket --bigkeys", b"")?.text().contains("1 strings with 5 bytes"));
        assert_ne!(cli(&format!("-u redis://{} PING", gateway.address), b"")?.text(), "PONG\n");
        Ok(())
    }
}
