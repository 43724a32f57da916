//! What only `tcp` does: late replies, lost connections, and peers that break the protocol.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use fabric::{AnyLane, Batch, Deadline, Lane, LaneError, Transport};
use layouts::{
    control::{Answer, Opening, encode_frame},
    lane::LaneRequest,
    tcp::{HEADER_BYTES, Refusal, Reply, Request, WireVerb},
};

use crate::harness::{
    Client, Node, PATIENCE, eventually, greet, now, patiently, read_word, run, segment,
};

/// A lane whose other end the test plays.
pub fn lane_and_peer() -> (AnyLane, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let node = listener.local_addr().unwrap();
    let client = Client { node, ..Node::start(Transport::Tcp).admit() };
    let lane = thread::spawn(move || client.lane());
    let (mut peer, _) = listener.accept().unwrap();
    greet(&mut peer);
    let mut answer = Vec::new();
    encode_frame(&Answer::Ok(()), &mut answer);
    peer.write_all(&answer).unwrap();
    (lane.join().unwrap(), peer)
}

/// Reads a request, and returns the data of its WRITEs.
fn take_request(peer: &mut TcpStream) -> Vec<u8> {
    let mut header = [0; HEADER_BYTES];
    peer.read_exact(&mut header).unwrap();
    let request = Request::decode(header);
    let mut body = vec![0; request.data().end - HEADER_BYTES];
    peer.read_exact(&mut body).unwrap();
    body.split_off(request.list_bytes as usize)
}

/// A lane to a real node on which the test sends what it likes.
pub fn raw_lane(client: &Client) -> TcpStream {
    let opening = Opening::Lane(client.welcome.ticket, LaneRequest::Tcp);
    let (stream, ()) =
        fabric::control::open(&client.node.into(), &opening, &mut patiently()).unwrap();
    let stream = TcpStream::from(std::os::fd::AsFd::as_fd(&stream).try_clone_to_owned().unwrap());
    stream.set_nonblocking(false).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn request(verbs: &[WireVerb], data: &[u8]) -> Vec<u8> {
    let mut list = Vec::new();
    verbs.iter().for_each(|verb| verb.encode(&mut list));
    let header = Request { list_bytes: list.len() as u32, data_bytes: data.len() as u32 };
    [&header.encode(), &list[..], data].concat()
}

fn run_briefly(lane: &mut AnyLane, batch: &mut Batch) -> Result<(), LaneError> {
    now(lane.run(batch, &mut Deadline::after(Duration::from_millis(20))))
}

fn poll(lane: &mut AnyLane) -> Result<(), LaneError> {
    now(lane.settle(&mut Deadline::after(Duration::ZERO)))
}

#[test]
fn a_late_reply_is_settled_piece_by_piece_and_the_lane_goes_on() {
    let ((mut lane, mut peer), mut batch) = (lane_and_peer(), Batch::default());
    batch.read(segment(1), 32);
    assert_eq!(run_briefly(&mut lane, &mut batch), Err(LaneError::TimedOut));
    take_request(&mut peer);
    for byte in Reply::Done(32).encode().into_iter().chain([9; 32]) {
        assert_eq!(poll(&mut lane), Err(LaneError::TimedOut));
        peer.write_all(&[byte]).unwrap();
    }
    eventually("the batch is settled", || poll(&mut lane).is_ok());

    peer.write_all(&[&Reply::Done(16).encode()[..], &[1; 16]].concat()).unwrap();
    assert_eq!(read_word(&mut lane, segment(1)), Ok(u64::from_le_bytes([1; 8])));
}

#[test]
fn a_request_that_timed_out_half_sent_is_finished_without_its_batch() {
    let ((mut lane, mut peer), mut batch) = (lane_and_peer(), Batch::default());
    rustix::net::sockopt::set_socket_recv_buffer_size(&peer, 64 << 10).unwrap();
    let mut data = vec![0; Batch::MAX_BYTES];
    fastrand::Rng::with_seed(1).fill(&mut data);
    batch.write(segment(1), data.len() as u32).copy_from_slice(&data);
    assert_eq!(run_briefly(&mut lane, &mut batch), Err(LaneError::TimedOut));
    batch.parts().1.fill(0);
    let settled = thread::spawn(move || now(lane.settle(&mut patiently())));
    assert!(take_request(&mut peer) == data);
    peer.write_all(&Reply::Done(0).encode()).unwrap();
    assert_eq!(settled.join().unwrap(), Ok(()));
}

#[test]
fn a_lost_or_garbled_reply_breaks_only_a_batch_that_writes() {
    let replies: [&[u8]; 4] = [b"", &[0; 3], b"HTTP/1.1", &Reply::Done(u32::MAX).encode()];
    for reply in replies {
        for writes in [false, true] {
            let ((mut lane, mut peer), mut batch) = (lane_and_peer(), Batch::default());
            _ = if writes { batch.cas(segment(1), 0, 1) } else { batch.read(segment(1), 8) };
            peer.write_all(reply).unwrap();
            peer.shutdown(Shutdown::Write).unwrap();
            let error = run(&mut lane, &mut batch).unwrap_err();
            assert_eq!(matches!(error, LaneError::Broken(_)), writes, "{error:?}");
            assert_eq!(poll(&mut lane), Err(error));
            assert!(matches!(run(&mut lane, &mut batch), Err(LaneError::Refused(_))));
        }
    }
}

#[test]
fn a_batch_over_the_limits_is_refused() {
    let node = Node::start(Transport::Tcp);
    let mut batch = Batch::default();
    batch.write(segment(1), Batch::MAX_BYTES as u32 + 8).fill(1);
    assert!(matches!(run(&mut node.admit().lane(), &mut batch), Err(LaneError::Refused(_))));
    assert_eq!(node.word(segment(1)), 0);
}

#[test]
fn a_malformed_request_is_refused_whole() {
    let node = Node::start(Transport::Tcp);
    let (client, address) = (node.admit(), segment(1));
    let swap = WireVerb::Cas { address, expected: 0, new: 1 };
    for frame in [
        vec![0xff; HEADER_BYTES],
        [&Request { list_bytes: 16, data_bytes: 0 }.encode()[..], &[0x55; 16]].concat(),
        request(&[swap, WireVerb::Write { address, bytes: 32 }], &[1; 16]),
        request(&[swap], &[1; 16]),
        request(&[swap, WireVerb::Read { address, bytes: u32::MAX - 7 }], &[]),
        request(&[WireVerb::Read { address, bytes: 4 << 20 }; 2], &[]),
        request(&[WireVerb::Read { address, bytes: 8 }; Batch::MAX_VERBS + 1], &[]),
    ] {
        let (mut stream, mut reply) = (raw_lane(&client), Vec::new());
        stream.write_all(&frame).unwrap();
        stream.read_to_end(&mut reply).unwrap();
        assert_eq!(reply, Reply::Refused(Refusal::Malformed).encode());
    }
    assert_eq!(read_word(&mut client.lane(), address), Ok(0));
}

#[test]
fn every_damaged_request_gets_a_reply() {
    let node = Node::start(Transport::Tcp);
    let (client, address) = (node.admit(), segment(1));
    let verbs = [
        WireVerb::Write { address, bytes: 24 },
        WireVerb::Cas { address, expected: 0, new: 1 },
        WireVerb::Read { address, bytes: 128 },
    ];
    let (sound, mut rng) = (request(&verbs, &[1; 32]), fastrand::Rng::with_seed(3));
    let mut outcomes = Vec::new();
    for _ in 0..300 {
        let mut frame = sound.clone();
        for _ in 0..rng.u32(1..4) {
            frame[rng.usize(HEADER_BYTES..sound.len())] ^= 1 << rng.u32(..8);
        }
        let (mut stream, mut header) = (raw_lane(&client), [0; HEADER_BYTES]);
        stream.write_all(&frame).unwrap();
        stream.read_exact(&mut header).unwrap();
        outcomes.push(Reply::decode(header).unwrap());
    }
    for reply in [Refusal::Malformed, Refusal::OutOfRange].map(Reply::Refused) {
        assert!(outcomes.contains(&reply));
    }
    assert!(outcomes.contains(&Reply::Done(16 + 128)));
}

#[test]
fn peers_that_stall_hold_up_neither_others_nor_their_own_fence() {
    let node = Node::start(Transport::Tcp);
    let (client, address) = (node.admit(), segment(1));
    let (mut deaf, mut slow) = (raw_lane(&client), raw_lane(&client));
    rustix::net::sockopt::set_socket_recv_buffer_size(&deaf, 4096).unwrap();
    let huge = WireVerb::Read { address, bytes: Batch::MAX_BYTES as u32 };
    deaf.write_all(&request(&[huge], &[])).unwrap();
    deaf.read_exact(&mut [0; HEADER_BYTES]).unwrap();
    let frame = request(&[WireVerb::Cas { address, expected: 0, new: 1 }], &[]);
    slow.write_all(&frame[..20]).unwrap();

    assert_eq!(read_word(&mut node.admit().lane(), address), Ok(0));
    assert_eq!(node.fence(&client), []);
    _ = slow.write_all(&frame[20..]);
    let mut header = [0; HEADER_BYTES];
    slow.read_exact(&mut header).unwrap();
    assert_eq!(Reply::decode(header), Some(Reply::Refused(Refusal::Fenced)));
    assert_eq!(node.word(address), 0);
}
