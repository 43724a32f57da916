//! An etcd that refuses a login, lacks its gateway, or grants a longer lease than was asked.

use std::{
    fs,
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use farkv_tests::harness::{Cluster, Etcd, PATIENCE, Process, eventually, programs};
use kv_client::Transport;
use membership::{Credentials, Error, Location, Registry};

use crate::Ended;

fn create(endpoint: &str, flags: &[&str]) -> Ended {
    let server = format!("etcd://{endpoint}/pool");
    let words = ["cluster", "create", "--replicas", "1", "--server", &server];
    Ended::of(programs::named("kv").args(words).args(flags))
}

fn logins(etcd: &Etcd) -> Result<u32> {
    Ok(Etcd::requests(&etcd.endpoints, Some("Authenticate"))?.try_into()?)
}

mod outside {
    use super::*;

    #[test]
    fn refused_logins_back_off_until_one_is_taken() -> Result<()> {
        let etcd = Etcd::with(Ipv4Addr::LOCALHOST.into(), 1, &["--bcrypt-cost", "4"], &[])?;
        let control = |words: &str| programs::output_of(etcd.control().args(words.split(' ')));
        for words in [
            "user add root:sesame",
            "user grant-role root root",
            "user add idle:sesame",
            "auth enable",
        ] {
            control(words)?;
        }
        let password = tempfile::NamedTempFile::new()?;
        fs::write(&password, "sesame")?;
        // The first user has no role, and the second is not there.
        for (user, words) in [("idle", "permission denied"), ("late", "invalid user ID")] {
            let mut credentials = Credentials::default();
            credentials.user = Some(user.into());
            credentials.password_file = Some(password.path().into());
            let location = Location::new(&etcd.endpoints, "pool")?;
            let mut registry = Registry::new(&location, &credentials, PATIENCE)?;
            let (before, began) = (logins(&etcd)?, Instant::now());
            for _ in 0..50 {
                let error = registry.registrations().unwrap_err();
                assert!(matches!(&error, Error::Denied(why) if why.contains(words)), "{error}");
                thread::sleep(Duration::from_millis(10));
            }
            // The pauses double from no less than 3/16 s.
            let most = 1 + (1 + began.elapsed().as_millis() / 187).ilog2();
            let count = logins(&etcd)? - before;
            assert!((1..=most).contains(&count), "{count} logins for 50 calls as {user}");

            if user == "late" {
                control("--user root:sesame user add late:sesame")?;
            }
            control(&format!("--user root:sesame user grant-role {user} root"))?;
            eventually("the user is let in", || Ok(registry.registrations().is_ok()))?;
        }
        Ok(())
    }

    #[test]
    fn a_config_file_that_leaves_the_gateway_off_is_named_and_the_fix_works() -> Result<()> {
        let fix = "enable-grpc-gateway: true";
        for (more, words) in [("", fix), (fix, "created")] {
            let folder = tempfile::tempdir_in("/dev/shm")?;
            let sockets = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
            let [clients, peers] = sockets.map(|it| it.local_addr().unwrap().to_string());
            let settings = format!(
                "listen-client-urls: http://{clients}\nadvertise-client-urls: http://{clients}\n\
                 listen-peer-urls: http://{peers}\nheartbeat-interval: 10\nelection-timeout: 100\n{more}"
            );
            fs::write(folder.path().join("etcd.yml"), settings)?;
            let mut etcd = Command::new("etcd");
            etcd.args(["--config-file", "etcd.yml"]).current_dir(&folder).stderr(Stdio::null());
            let _etcd = Process::start(&mut etcd)?;
            eventually("etcd listens", || Ok(TcpStream::connect(&clients).is_ok()))?;
            let ended = create(&clients, &["--timeout", "1m"]);
            match more {
                "" => ended.failed_with(words),
                _ => assert!(ended.text().starts_with(words), "{ended:?}"),
            }
        }
        Ok(())
    }

    #[test]
    fn a_server_certificate_that_the_gateway_cannot_use_is_named() -> Result<()> {
        let folder = crate::tls::certificates()?;
        programs::shell(&format!(
            "cd '{}'; openssl req -x509 -key node.key -subj /CN=etcd -out server.pem \
             -CA authority.pem -CAkey authority.key -addext subjectAltName=IP:127.0.0.1 \
             -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth",
            folder.path().display()
        ))?;
        let [ca, server, cert, key] = &["authority.pem", "server.pem", "node.pem", "node.key"]
            .map(|it| folder.path().join(it).display().to_string());
        let etcd = Etcd::with(
            Ipv4Addr::LOCALHOST.into(),
            1,
            &[
                "--client-cert-auth",
                "--trusted-ca-file",
                ca,
                "--cert-file",
                server,
                "--key-file",
                key,
            ],
            &["--cacert", ca, "--cert", cert, "--key", key],
        )?;
        let flags = ["--etcd-ca", ca, "--etcd-cert", cert, "--etcd-key", key, "--timeout", "1m"];
        create(&etcd.endpoints, &flags).failed_with("usage clientAuth");
        create(&etcd.endpoints, &[]).failed_with("give --etcd-ca");
        Ok(())
    }

    #[test]
    fn a_node_goes_by_the_lease_that_etcd_granted_and_says_so() -> Result<()> {
        let etcd = Etcd::with(Ipv4Addr::LOCALHOST.into(), 1, &["--election-timeout", "2500"], &[])?;
        let mut cluster = Cluster::create(etcd, Transport::Tcp, 1, Duration::from_millis(500))?;
        let log = tempfile::NamedTempFile::new()?;
        let mut node = programs::kv_server();
        let flags = cluster.node_flags("127.0.0.1:0");
        node.args(flags.iter().map(|it| if it == "error" { "warn" } else { it }));
        let began = Instant::now();
        let node = Process::start(node.stderr(log.reopen()?))?;
        let line = node.line()?;
        let address = farkv_tests::harness::field(&line, "address")?;
        let is_ready = || {
            Ended::of(programs::named("kv").args(["ready", "--server", address])).status == Some(0)
        };
        eventually("the node is ready", || Ok(is_ready()))?;
        let said = fs::read_to_string(&log)?;
        assert_eq!(
            said.matches("granted a lease of 4s, where --lease is 500ms").count(),
            1,
            "{said}"
        );

        cluster.etcd.members[0].kill()?;
        eventually("the lease runs out", || Ok(!is_ready()))?;
        assert!(began.elapsed() >= Duration::from_secs(4), "the node went by its --lease");
        Ok(())
    }
}

/// etcd 3.4.23 has no `--listen-client-http-urls`, so this port does as a gRPC server does: it sends
/// an HTTP/2 SETTINGS frame, reads the length of a preface, and hangs up.
#[test]
fn a_port_that_serves_only_grpc_is_named() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let endpoint = listener.local_addr()?.to_string();
    let server = thread::spawn(move || {
        let mut stream = listener.accept()?.0;
        stream.write_all(&[0, 0, 6, 4, 0, 0, 0, 0, 0, 0, 5, 0, 0, 64, 0])?;
        stream.read_exact(&mut [0; 24])
    });
    create(&endpoint, &["--timeout", "1m"]).failed_with("--listen-client-http-urls");
    Ok(server.join().unwrap()?)
}
