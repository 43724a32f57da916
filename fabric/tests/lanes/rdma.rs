//! What only `rdma` does. These tests need a device; see scripts/test.

use std::{env, fs, process::Command, thread};

use fabric::{Batch, Transport};
use layouts::{
    control::Opening,
    lane::LaneRequest,
    rdma::{Endpoint, Limits, Offer, Request},
};

use crate::harness::{Client, Node, eventually, patiently, read_word, run, segment, swap};

const ROLE_VARIABLE: &str = "FARKV_TEST_ROLE";

/// The part that [`again`] gave this process.
pub fn role() -> Option<String> {
    env::var(ROLE_VARIABLE).ok()
}

/// Runs the calling test alone in a new process, which these words start.
pub fn again(words: &[&str], role: &str) -> Command {
    let mut command = Command::new("env");
    command.args(words).arg(env::current_exe().unwrap()).env(ROLE_VARIABLE, role);
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    command
}

pub fn passes(command: &mut Command) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

fn count_up(client: &Client, times: u32) {
    let (mut lane, mut seen, mut wins) = (client.lane(), 0, 0);
    while wins < times {
        let found = swap(&mut lane, segment(1), seen, seen + 1).unwrap();
        wins += u32::from(found == seen);
        seen = found + u64::from(found == seen);
    }
}

#[test]
fn swaps_over_tcp_and_over_the_card_lose_nothing_to_each_other() {
    let node = Node::serving("127.0.0.1:0", &[Transport::Rdma, Transport::Tcp]).unwrap();
    thread::scope(|scope| {
        for transport in [Transport::Rdma, Transport::Tcp].repeat(2) {
            let client = Client { transport, ..node.admit() };
            scope.spawn(move || count_up(&client, 2000));
        }
    });
    assert_eq!(node.word(segment(1)), 8000);
}

#[test]
fn a_buffer_that_grows_or_is_exchanged_is_registered_anew() {
    let node = Node::start(Transport::Rdma);
    let (mut lane, mut batches) = (node.admit().lane(), [Batch::default(), Batch::default()]);
    for power in 3..21 {
        node.region.write(segment(2), &vec![power; 1 << power]).unwrap();
        let batch = &mut batches[usize::from(power / 2 % 2)];
        batch.clear();
        let span = batch.read(segment(2), 1 << power);
        run(&mut lane, batch).unwrap();
        assert!(batch.data(span) == vec![power; 1 << power]);
    }
}

/// This process's open files, pinned memory, and verbs objects as the kernel lists them.
fn resources() -> (usize, String, [usize; 4]) {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let pinned = status.lines().find(|line| line.starts_with("VmPin")).unwrap().to_owned();
    let [pairs, queues, memory, domains] = ["qp", "cq", "mr", "pd"].map(|kind| {
        let listed = Command::new("rdma").args(["resource", "show", kind]).output().unwrap();
        assert!(listed.status.success());
        String::from_utf8(listed.stdout).unwrap()
    });
    // The kernel names the thread that made an object, and the node's threads make queue pairs.
    let thread = fs::read_link("/proc/thread-self").unwrap();
    let ours = format!(" pid {} ", thread.file_name().unwrap().display());
    let domains = domains.lines().filter(|line| line.contains(&ours));
    let domains: Vec<_> = domains.map(|line| line.split(' ').nth(3).unwrap()).collect();
    let within =
        |list: &str| domains.iter().map(|pdn| list.matches(&format!(" pdn {pdn} ")).count()).sum();
    let objects = [within(&pairs), within(&memory), queues.matches(&ours).count(), domains.len()];
    (fs::read_dir("/proc/self/fd").unwrap().count(), pinned, objects)
}

#[test]
fn connecting_again_and_again_leaks_nothing() {
    if role().is_none() {
        return passes(&mut again(&[], "alone"));
    }
    let at_first = resources();
    let node = Node::start(Transport::Rdma);
    let serving = resources();
    assert!(serving.2.iter().all(|&count| count > 0), "{serving:?}");
    for _ in 0..50 {
        let client = node.admit();
        let mut lane = client.lane();
        assert_eq!(read_word(&mut lane, segment(1)), Ok(0));
        node.fence(&client);
        assert!(read_word(&mut lane, segment(1)).is_err());
    }
    eventually("the fenced clients' resources are back", || resources() == serving);

    let connector = node.admit().connect().unwrap();
    for _ in 0..50 {
        connector.open(&mut patiently()).unwrap();
    }
    let queue_pairs = resources().2[0] - serving.2[0];
    assert!(queue_pairs < 5, "the node keeps {queue_pairs} ends of closed lanes");
    drop((connector, node));
    assert_eq!(resources(), at_first);
}

#[test]
fn a_request_that_makes_no_sense_is_refused() {
    let node = Node::start(Transport::Rdma);
    let client = node.admit();
    let Offer { addresses, limits, .. } = client.welcome.offers.rdma.clone().unwrap();
    let from = Endpoint { address: addresses[0], queue_pair: 99, first_packet: 0 };
    let faults: [fn(&mut Request); 4] = [
        |request| request.to.gid[15] ^= 0x80,
        |request| request.from.queue_pair = u32::MAX,
        |request| request.limits.mtu_bytes = 0,
        |request| request.limits = Limits { reads_in_flight: 0, ..request.limits },
    ];
    for fault in faults {
        let mut request = Request { from, to: addresses[0], limits, traffic_class: 0 };
        fault(&mut request);
        let opening = Opening::Lane(client.welcome.ticket, LaneRequest::Rdma(request));
        let answer =
            fabric::control::open::<Endpoint>(&client.node.into(), &opening, &mut patiently());
        assert!(answer.unwrap_err().to_string().contains("makes no sense"));
    }
    assert_eq!(read_word(&mut client.lane(), segment(1)), Ok(0));
}

#[test]
fn an_offer_that_makes_no_sense_opens_no_lane() {
    let node = Node::start(Transport::Rdma);
    let why = |fault: fn(&mut Offer)| {
        let mut client = node.admit();
        fault(client.welcome.offers.rdma.as_mut().unwrap());
        client.try_lane().unwrap_err().to_string()
    };
    assert!(why(|offer| offer.region.keys.clear()).contains("makes no sense"));
    assert!(why(|offer| offer.limits.message_bytes = 0).contains("makes no sense"));
    assert!(why(|offer| offer.addresses.clear()).contains("same kind of network"));
    assert!(why(|offer| offer.region.keys[0] ^= 1).contains("refused a request"));
}

#[test]
fn a_bad_setting_or_a_low_memlock_limit_is_explained() {
    if let Some(expected) = role() {
        let why = Node::serving("127.0.0.1:0", &[Transport::Rdma]).err().unwrap().to_string();
        return assert!(why.contains(&expected), "{why}");
    }
    passes(&mut again(&["FARKV_RDMA_DEVICE=absent0"], "no RDMA device named \"absent0\""));
    passes(&mut again(&["FARKV_RDMA_TRAFFIC_CLASS=256"], "from 0 to 255"));
    let mut limited = vec!["prlimit", "--memlock=1048576"];
    if rustix::process::geteuid().is_root() {
        limited.extend(["setpriv", "--bounding-set=-ipc_lock"]);
    }
    passes(&mut again(&limited, "16777216 more bytes for RDMA under a memlock limit of 1048576"));
}

#[test]
fn libibverbs_is_not_loaded_until_it_is_needed() {
    if role().is_none() {
        return passes(&mut again(&[], "alone"));
    }
    let loaded = || fs::read_to_string("/proc/self/maps").unwrap().contains("libibverbs");
    assert!(!loaded());
    let _node = Node::start(Transport::Rdma);
    assert!(loaded());
}
