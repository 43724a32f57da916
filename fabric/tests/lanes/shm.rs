//! What only `shm` does: hazard pointers that pin segments, and the mapping.

use std::{fs, os::fd::OwnedFd, sync::Arc};

use fabric::{HazardPointers, Host, HostError, LaneError, Region, Transport};
use layouts::SegmentId;
use rustix::{
    net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType},
    process::{Pid, Signal, WaitOptions, kill_process, waitpid},
};

use crate::harness::{
    Client, Node, Process, REGION_BYTES, eventually, geometry, patiently, read_word, segment, swap,
};

fn signal(process: &Process, signal: Signal) {
    kill_process(Pid::from_child(&process.0), signal).unwrap();
}

/// Starts a scribbling process on the node's first lane, stops it inside a batch, and fences it.
fn stall_and_fence(node: &Node, test: &str) -> (Client, Process) {
    let client = node.admit();
    let process = client.spawn(test);
    let hazards = HazardPointers::new(node.region.clone(), geometry(), 0).unwrap();
    eventually("the client stops inside a batch", || {
        signal(&process, Signal::STOP);
        waitpid(Some(Pid::from_child(&process.0)), WaitOptions::UNTRACED).unwrap();
        let stalled = !hazards.is_clear();
        if !stalled {
            signal(&process, Signal::CONT);
        }
        stalled
    });
    assert_eq!(node.fence(&client), (2..10).map(SegmentId).collect::<Vec<_>>());
    assert_eq!(node.host().poll(), []);
    assert!(node.host().needs_polling());
    (client, process)
}

#[test]
fn a_stalled_batch_pins_its_segments_until_it_ends() {
    if let Some(client) = Client::inherited() {
        return assert_ne!(client.scribble(), LaneError::TimedOut);
    }
    let node = Node::start(Transport::Shm);
    let (client, mut process) =
        stall_and_fence(&node, "shm::a_stalled_batch_pins_its_segments_until_it_ends");
    signal(&process, Signal::CONT);
    node.await_release(&client);
    assert_eq!(node.word(segment(2)), node.word(segment(9) + (geometry().segment_bytes() - 8)));
    assert!(process.0.wait().unwrap().success());
}

#[test]
fn a_stalled_batch_pins_its_segments_until_it_is_killed() {
    if let Some(client) = Client::inherited() {
        panic!("the lane ended before its process: {}", client.scribble());
    }
    let node = Node::start(Transport::Shm);
    let (client, process) =
        stall_and_fence(&node, "shm::a_stalled_batch_pins_its_segments_until_it_is_killed");
    drop(process);
    node.await_release(&client);
}

#[test]
fn a_batch_that_stalls_in_the_nodes_own_process_is_released_when_its_lane_is_dropped() {
    let node = Node::start(Transport::Shm);
    let client = node.admit();
    let lane = client.lane();
    let mut batch = fabric::Batch::default();
    batch.cas(segment(5), 0, segment(7).to_word());
    HazardPointers::new(node.region.clone(), geometry(), 0).unwrap().publish(batch.verbs());
    assert_eq!(node.fence(&client), [5, 7].map(SegmentId));
    assert_eq!(node.host().poll(), []);
    drop(lane);
    node.await_release(&client);
}

#[test]
fn marks_are_lent_again_only_once_their_holder_has_let_go() {
    let node = Node::start(Transport::Shm);
    let sleeper = node.admit();
    let mut revoked = sleeper.lane();
    node.fence(&sleeper);

    let clients = [node.admit(), node.admit()];
    let _lanes: Vec<_> =
        (1..geometry().shape().lanes).map(|n| clients[n as usize % 2].lane()).collect();
    let late = node.admit();
    assert!(late.try_lane().unwrap_err().to_string().contains("all of its 300 shm lanes"));
    assert!(matches!(swap(&mut revoked, segment(1), 0, 1), Err(LaneError::Refused(_))));

    drop(revoked);
    eventually("the hazard pointers serve a new lane", || {
        late.try_lane().is_ok_and(|mut lane| swap(&mut lane, segment(1), 0, 1) == Ok(0))
    });
}

#[test]
fn a_fence_spares_hazard_pointers_that_have_passed_to_another_client() {
    let node = Node::start(Transport::Shm);
    let (earlier, later) = (node.admit(), node.admit());
    (0..200).for_each(|_| drop(earlier.lane()));
    let mut lanes: Vec<_> = (0..200).map(|_| later.lane()).collect();
    node.fence(&earlier);
    assert!(lanes.iter_mut().all(|lane| read_word(lane, segment(1)) == Ok(0)));
}

#[test]
fn a_client_maps_the_region_once_and_shares_its_huge_pages() {
    if let Some(client) = Client::inherited() {
        let (first, mut lane) = (client.connect().unwrap(), client.lane());
        let huge_bytes = read_word(&mut lane, segment(1)).unwrap();
        swap(&mut lane, segment(2), 0, 1).unwrap();
        let mut other = first.open(&mut patiently()).unwrap();
        for address in (0..REGION_BYTES).step_by(1 << 20).map(layouts::Address) {
            read_word(&mut other, address).unwrap();
        }
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        assert_eq!(maps.matches("memfd:farkv").count(), 1);
        let fields = ["ShmemPmdMapped:", "Shared_Hugetlb:", "Private_Hugetlb:"];
        let kib = maps.lines().filter_map(|line| {
            let size = fields.iter().find_map(|field| line.strip_prefix(field))?;
            size.trim_end_matches("kB").trim().parse::<u64>().ok()
        });
        return assert!(kib.sum::<u64>() << 10 >= huge_bytes);
    }
    let node = Node::start(Transport::Shm);
    let huge_bytes = if node.region.huge_pages() { REGION_BYTES } else { 0 };
    node.region.write(segment(1), &huge_bytes.to_le_bytes()).unwrap();
    let mut process =
        node.admit().spawn("shm::a_client_maps_the_region_once_and_shares_its_huge_pages");
    assert!(process.0.wait().unwrap().success());
    assert_eq!(node.word(segment(2)), 1, "the client ran");
}

#[test]
fn garbage_and_silence_on_the_socket_keep_no_client_out() {
    let node = Node::start(Transport::Shm);
    let client = node.admit();
    let name = client.welcome.offers.shm.as_ref().unwrap();
    let connect = || -> OwnedFd {
        let (flags, kind) = (net::SocketFlags::CLOEXEC, SocketType::SEQPACKET);
        let socket = net::socket_with(AddressFamily::UNIX, kind, flags, None).unwrap();
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap())
            .unwrap();
        socket
    };
    let _silent: Vec<_> = (0..20).map(|_| connect()).collect();
    for garbage in [&b"x"[..], &[0; 4], &[0xff; 9000]] {
        let socket = connect();
        net::send(&socket, garbage, SendFlags::empty()).unwrap();
        assert_eq!(net::recv(&socket, &mut [0; 64], RecvFlags::empty()), Ok((0, 0)));
    }
    assert_eq!(read_word(&mut client.lane(), segment(1)), Ok(0));
}

#[test]
fn a_client_is_told_why_it_cannot_use_a_transport() {
    let node = Node::start(Transport::Shm);
    let mut client = node.admit();
    let why = |client: &Client| client.connect().unwrap_err().to_string();
    assert!(why(&Client { transport: Transport::Tcp, ..client.clone() }).contains("not serve tcp"));
    #[cfg(not(feature = "rdma"))]
    assert!(why(&Client { transport: Transport::Rdma, ..client.clone() }).contains("--features"));
    // No socket has this name, just as none has the name of a node's on another host.
    client.welcome.offers.shm.as_mut().unwrap().push('x');
    assert!(why(&client).contains("another host"));
    client.welcome.offers.shm = None;
    assert!(why(&client).contains("not serve shm"));
}

#[test]
fn a_host_serves_what_it_can_by_default_and_refuses_what_it_cannot() {
    let start = |region: std::io::Result<Region>, transports: &[Transport]| {
        Host::new(
            Arc::new(region.unwrap()),
            geometry(),
            &fabric::Serving { transports: transports.to_vec(), ..Default::default() },
            Arc::new(|| ()),
        )
    };
    let both = start(Region::create(REGION_BYTES), &[Transport::Shm, Transport::Rdma]);
    assert!(matches!(both, Err(HostError::RdmaWithShm)));
    let private = start(Region::private(REGION_BYTES), &[Transport::Shm]);
    assert!(private.unwrap_err().to_string().contains("private"));
    assert!(matches!(start(Region::private(4096), &[]), Err(HostError::RegionTooSmall { .. })));
    let default = start(Region::create(REGION_BYTES), &[]).unwrap();
    assert!(matches!(default.transports(), [Transport::Shm | Transport::Rdma, Transport::Tcp]));
}
