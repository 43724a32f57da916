//! RDMA where the test decides what devices and networks there are. Each test boots guests, and
//! runs again inside them; only there does it change anything.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    thread,
    time::Duration,
};

use fabric::{AnyLane, Batch, Deadline, Lane, LaneError, Transport};
use layouts::control;

use crate::{
    harness::{
        Client, Node, eventually, now, patiently, read_frame, read_word, run, segment, swap,
    },
    rdma::{again, passes, role},
};

const GUEST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/rdma-vm");

fn shell(line: &str) {
    assert!(Command::new("sh").args(["-ec", line]).status().unwrap().success(), "{line}");
}

fn counter(device: &str, name: &str) -> u64 {
    // The kernel keeps each reading for some milliseconds.
    thread::sleep(Duration::from_millis(30));
    let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/{name}");
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// Why a node does not start, or else why it is not ready.
fn why_not_served() -> String {
    match Node::serving("127.0.0.1:0", &[Transport::Rdma]) {
        Ok(node) => node.host().trouble_probe()().unwrap_or_default(),
        Err(error) => error.to_string(),
    }
}

#[test]
fn any_usable_port_is_found_and_the_lack_of_one_is_explained() {
    if role().is_none() {
        return passes(&mut again(&[GUEST], "guest"));
    }
    let swaps_through = |device, transport| {
        let node = Node::serving("127.0.0.1:0", &[]).unwrap();
        assert_eq!(node.host().transports(), [Transport::Rdma, Transport::Tcp]);
        let mut lane = Client { transport, ..node.admit() }.lane();
        let before = counter(device, "rcvd_pkts");
        assert_eq!(swap(&mut lane, segment(1), 0, 1), Ok(0));
        assert!(counter(device, "rcvd_pkts") > before);
        assert_eq!(counter(device, "rdma_sends") + counter(device, "rdma_recvs"), 0);
    };
    swaps_through("rxe0", Transport::Rdma);
    swaps_through("rxe0", Transport::Tcp);

    // Only the link-local GID is left.
    shell("ip -4 address flush dev eth0");
    eventually("the address is gone", || why_not_served().is_empty());
    swaps_through("rxe0", Transport::Rdma);

    shell("ip link set eth0 down");
    eventually("the port is down", || why_not_served().contains("rxe0 port 1 is down"));

    shell(
        "ip link add eth1 type dummy; ip link set eth1 up
         ip address add 2001:db8::1/64 dev eth1 nodad; rdma link add rxe1 type rxe netdev eth1",
    );
    eventually("the second device is up", || why_not_served().is_empty());
    swaps_through("rxe1", Transport::Rdma);

    shell("rdma link delete rxe0; rdma link delete rxe1");
    assert!(why_not_served().contains("no RDMA device"));
    let node = Node::serving("127.0.0.1:0", &[]).unwrap();
    assert_eq!(node.host().transports(), [Transport::Shm, Transport::Tcp]);
}

/// Where the first guest hands out a session. The client's next byte asks to be fenced.
const DESK: &str = "192.0.2.1:7000";

#[test]
fn lanes_between_two_hosts_carry_data_and_end_when_cut_or_fenced() {
    match role().as_deref() {
        Some("node") => return serve_one_client(),
        Some(_) => return use_the_other_guest(),
        None => {}
    }
    let link = std::env::temp_dir().join(format!("farkv-link-{}", std::process::id()));
    let guest = |number, role| {
        let mut command = again(&[GUEST], role);
        command.env("LINK", &link).env("NODE", number).env("TIME_LIMIT", "300");
        move || passes(&mut command)
    };
    let guests = [guest("1", "node"), guest("2", "client")].map(thread::spawn);
    let passed = guests.map(|guest| guest.join().is_ok());
    _ = fs::remove_file(link);
    assert_eq!(passed, [true; 2]);
}

fn serve_one_client() {
    let node = Node::serving("192.0.2.1:0", &[Transport::Rdma]).unwrap();
    let (mut desk, _) = TcpListener::bind(DESK).unwrap().accept().unwrap();
    let (client, mut frame) = (node.admit(), Vec::new());
    control::encode_frame(&(client.node, &client.welcome), &mut frame);
    desk.write_all(&frame).unwrap();
    desk.read_exact(&mut [0]).unwrap();
    node.fence(&client);
    desk.write_all(&[0]).unwrap();
    assert_eq!(desk.read(&mut [0]).unwrap(), 0);
    assert_eq!(node.word(segment(1)), 1000);
}

fn hastily() -> Deadline {
    Deadline::after(Duration::ZERO)
}

/// Within one guest, Soft-RoCE is done with a batch by the time that it has been posted.
fn a_batch_that_times_out_leaves_its_memory_with_the_lane(lane: &mut AnyLane) {
    let (mut batch, mut lent) = (Batch::default(), 0);
    eventually("a long READ outlasts its deadline", || {
        batch.clear();
        batch.read(segment(2), 1 << 20);
        lent = batch.buffer_id();
        now(lane.run(&mut batch, &mut hastily())) == Err(LaneError::TimedOut)
    });
    batch.clear();
    batch.write(segment(2), 1 << 20).fill(9);
    let read = batch.read(segment(2), 1 << 20);
    assert_ne!(batch.buffer_id(), lent);
    eventually("polling finds the READ done", || match now(lane.settle(&mut hastily())) {
        Err(LaneError::TimedOut) => false,
        settled => settled.map(|()| true).unwrap(),
    });
    run(lane, &mut batch).unwrap();
    assert!(batch.data(read) == vec![9; 1 << 20]);
}

fn use_the_other_guest() {
    let mut desk = None;
    eventually("the node listens", || {
        desk = TcpStream::connect(DESK).ok();
        desk.is_some()
    });
    let mut desk = desk.unwrap();
    let (node, welcome) = read_frame(&mut desk);
    let client = Client { node, welcome, transport: Transport::Rdma };
    let (mut lane, mut batch) = (client.lane(), Batch::default());
    for count in 0..1000 {
        assert_eq!(swap(&mut lane, segment(1), count, count + 1), Ok(count));
    }
    let mut data = vec![0; 2 << 20];
    fastrand::Rng::with_seed(1).fill(&mut data);
    batch.write(segment(2), 2 << 20).copy_from_slice(&data);
    let read = batch.read(segment(2), 2 << 20);
    run(&mut lane, &mut batch).unwrap();
    assert!(batch.data(read) == data);

    a_batch_that_times_out_leaves_its_memory_with_the_lane(&mut lane);

    // The node still answers over TCP, but nothing comes back over RoCE.
    shell(
        "tc qdisc add dev eth0 clsact
         tc filter add dev eth0 ingress prio 1 protocol ip u32 \
             match ip protocol 17 0xff match ip dport 4791 0xffff action drop
         tc filter add dev eth0 ingress prio 2 protocol ipv6 u32 \
             match ip6 protocol 17 0xff match ip6 dport 4791 0xffff action drop",
    );
    batch.clear();
    batch.read(segment(1), 8);
    assert_eq!(now(lane.run(&mut batch, &mut hastily())), Err(LaneError::TimedOut));
    assert!(matches!(now(lane.settle(&mut patiently())), Err(LaneError::Refused(_))));
    let why = client.try_lane().unwrap_err().to_string();
    assert!(why.contains("no RDMA path from RoCE v2 192.0.2.2 to RoCE v2 192.0.2.1"), "{why}");

    shell("tc qdisc delete dev eth0 clsact");
    let mut lane = client.lane();
    assert_eq!(read_word(&mut lane, segment(1)), Ok(1000));
    desk.write_all(&[0]).unwrap();
    desk.read_exact(&mut [0]).unwrap();
    assert!(matches!(swap(&mut lane, segment(1), 1000, 0), Err(LaneError::Broken(_))));
}
