//! Copies with no batch in between. `rdma` makes those only for registered memory, which the system tests cover.

use std::{
    io::{Read, Write},
    time::Duration,
};

use fabric::{AnyLane, Buffers, Deadline, Direct, Lane, LaneError, Transport};
use layouts::{
    Address,
    tcp::{HEADER_BYTES, Refusal, Reply, Request, WireVerb},
};

use crate::{
    harness::{Node, REGION_BYTES, now, patiently, read_word, segment},
    tcp::{lane_and_peer, raw_lane},
};

/// Returns what the watcher was shown.
fn copy(
    lane: &mut AnyLane,
    mut direct: Direct<'_, '_>,
    deadline: &mut Deadline,
) -> Result<Vec<u8>, LaneError> {
    let mut shown = Vec::new();
    let mut copying = lane.begin_copy(&mut direct, deadline).expect("the lane reaches any buffer");
    copying.advance(&mut |it| shown.extend_from_slice(it), deadline).map(|()| shown)
}

#[test]
fn buffers_and_extents_may_be_cut_anywhere() {
    let mut rng = fastrand::Rng::with_seed(1);
    for transport in
        [Transport::Shm, Transport::Tcp].into_iter().skip(usize::from(!cfg!(target_os = "linux")))
    {
        let node = Node::start(transport);
        let mut lane = node.admit().lane();
        for count in (1..40).step_by(3) {
            let extent = |number| (segment(number) + rng.u32(..100), rng.u32(1..60_000));
            let extents = &Vec::from_iter((0..count).map(extent));
            let mut data = vec![0; extents.iter().map(|it| it.1 as usize).sum()];
            rng.fill(&mut data);
            let buffers = Buffers::Write(&Vec::from_iter(data.chunks(rng.usize(1..30_000))));
            assert!(
                copy(&mut lane, Direct::new(extents, buffers), &mut patiently()).unwrap() == data
            );
            let mut out = vec![0; data.len()];
            let buffers = Buffers::Read(&mut Vec::from_iter(out.chunks_mut(rng.usize(1..30_000))));
            let direct = Direct { extents, buffers, is_cached: count % 2 == 0 };
            let shown = copy(&mut lane, direct, &mut patiently()).unwrap();
            assert!(shown == data && out == data, "{transport}, {count} extents");
        }
    }
}

#[test]
fn the_rest_of_a_late_stream_is_discarded_and_the_lane_goes_on() {
    let ((mut lane, mut peer), mut out) = (lane_and_peer(), [0; 100]);
    peer.write_all(&[7; 40]).unwrap();
    let (extents, buffers) = (&[(segment(1), 100)], Buffers::Read(&mut [&mut out]));
    let direct = Direct::new(extents, buffers);
    let briefly = &mut Deadline::after(Duration::from_millis(20));
    assert_eq!(copy(&mut lane, direct, briefly), Err(LaneError::TimedOut));
    peer.write_all(&[&[9; 60][..], &Reply::Done(0).encode()].concat()).unwrap();
    assert_eq!(now(lane.settle(&mut patiently())), Ok(()));
    assert!(!out.contains(&9));
    peer.write_all(&[&Reply::Done(16).encode()[..], &[1; 16]].concat()).unwrap();
    assert_eq!(read_word(&mut lane, segment(1)), Ok(u64::from_le_bytes([1; 8])));
}

#[test]
fn a_bad_stream_is_refused_whole() {
    let node = Node::start(Transport::Tcp);
    let (client, address) = (node.admit(), segment(1));
    let write = WireVerb::Write { address, bytes: 8 };
    for (other, refusal) in [
        (WireVerb::Read { address, bytes: 8 }, Refusal::Malformed),
        (WireVerb::Cas { address, expected: 0, new: 1 }, Refusal::Malformed),
        (WireVerb::Write { address, bytes: 0 }, Refusal::Malformed),
        (WireVerb::Write { address: Address(REGION_BYTES - 1), bytes: 2 }, Refusal::OutOfRange),
    ] {
        let (mut stream, mut list, mut reply) = (raw_lane(&client), Vec::new(), [0; HEADER_BYTES]);
        [write, other].iter().for_each(|it| it.encode(&mut list));
        stream
            .write_all(&[&Request::stream(list.len() as u32).encode()[..], &list, &[1; 8]].concat())
            .unwrap();
        stream.read_exact(&mut reply).unwrap();
        assert_eq!(Reply::decode(reply), Some(Reply::Refused(refusal)));
    }
    assert_eq!(node.word(address), 0);
}
