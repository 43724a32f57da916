//! What every transport promises.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use fabric::{Batch, Host, Lane, LaneError, Transport};
use layouts::Address;

use crate::harness::{
    Client, Node, REGION_BYTES, eventually, now, patiently, read_word, run, segment, swap,
};

pub fn verbs_act_on_the_region_in_order(transport: Transport) {
    let node = Node::start(transport);
    let connector = node.admit().connect().unwrap();
    assert_eq!(connector.transport(), transport);
    let (mut lane, mut batch) = (connector.open(&mut patiently()).unwrap(), Batch::default());
    assert_eq!(lane.mapping().is_some(), transport == Transport::Shm);
    assert_eq!(run(&mut lane, &mut batch), Ok(()));

    lane.mapping().inspect(|it| it.region().prefetch(Address(u64::MAX), u32::MAX));
    batch.write(segment(1), 24).copy_from_slice(b"twenty-four bytes of it.");
    let read = batch.read(segment(1) + 8, 16);
    let lost = batch.cas(segment(2), 5, 6);
    let won = batch.cas(segment(3), 0, 7);
    assert_eq!(run(&mut lane, &mut batch), Ok(()));
    assert_eq!(batch.data(read), b"our bytes of it.");
    assert_eq!((batch.word(lost), node.word(segment(2))), (0, 0));
    assert_eq!((batch.word(won), node.word(segment(3))), (0, 7));
    assert_eq!(swap(&mut lane, segment(3), 0, 8), Ok(7));
    assert_eq!(read_word(&mut lane, Address(REGION_BYTES - 8)), Ok(0));
    assert_eq!(now(lane.settle(&mut patiently())), Ok(()));
}

pub fn every_size_and_alignment_is_copied_exactly(transport: Transport) {
    let node = Node::start(transport);
    let (mut lane, mut batch) = (node.admit().lane(), Batch::default());
    let mut rng = fastrand::Rng::with_seed(1);
    let mut model = vec![0; 2048];
    for bytes in (8..1400).step_by(8) {
        for offset in (0..64).step_by(8) {
            let place = offset as usize..(offset + bytes) as usize;
            rng.fill(&mut model[place.clone()]);
            batch.clear();
            batch.read(segment(2), 8 + offset);
            batch.write(segment(1) + offset, bytes).copy_from_slice(&model[place.clone()]);
            let exact = batch.read(segment(1) + offset, bytes);
            let around = batch.read(segment(1), 2048);
            run(&mut lane, &mut batch).unwrap();
            assert_eq!(batch.data(exact), &model[place]);
            assert_eq!(batch.data(around), model);
        }
    }
}

pub fn a_mark_changes_one_byte_and_adjacent_appends_are_one_verb(transport: Transport) {
    let node = Node::start(transport);
    let (mut lane, mut batch) = (node.admit().lane(), Batch::default());
    for number in 0..3 {
        batch.append(segment(1) + 16 * number, 16).fill(1 + number as u8);
        batch.cas(segment(2) + 8 * number, 0, 1);
    }
    // The first append keeps no room for others.
    assert_eq!(batch.cost().verbs, 2 + 3);
    run(&mut lane, &mut batch).unwrap();
    for byte in [0xf0, 0, 0xff] {
        batch.clear();
        batch.mark(segment(1) + 16, byte);
        run(&mut lane, &mut batch).unwrap();
        let words = [8, 16, 24, 32].map(|at| node.word(segment(1) + at).to_le_bytes());
        assert_eq!(words, [[1; 8], [2, 2, 2, 2, 2, 2, 2, byte], [2; 8], [3; 8]]);
    }
}

pub fn the_largest_batches_are_carried_out(transport: Transport) {
    let node = Node::start(transport);
    let (mut lane, mut batch) = (node.admit().lane(), Batch::default());
    let mut data = vec![0; Batch::MAX_BYTES];
    fastrand::Rng::with_seed(2).fill(&mut data);
    batch.write(segment(120), data.len() as u32).copy_from_slice(&data);
    run(&mut lane, &mut batch).unwrap();
    batch.clear();
    let all = batch.read(segment(120), data.len() as u32);
    run(&mut lane, &mut batch).unwrap();
    assert!(batch.data(all) == data);

    // Verbs of alternating kinds, in more segments than any hazard pointers hold.
    batch.clear();
    let place = |number: u32| segment(1 + number % 100) + number / 100 * 32;
    let word = |number: u32| segment(number % 200).to_word();
    let results: Vec<_> = (0..Batch::MAX_VERBS as u32 / 4)
        .map(|number| {
            batch.write(place(number), 8).copy_from_slice(&u64::from(number).to_le_bytes());
            let found = batch.cas(place(number) + 8, 0, word(number));
            batch.write(place(number) + 16, 8).fill(7);
            (number, found, batch.read(place(number), 8))
        })
        .collect();
    run(&mut lane, &mut batch).unwrap();
    for (number, found, read) in results {
        assert_eq!((batch.word(found), batch.word(read)), (0, number.into()));
        assert_eq!(node.word(place(number) + 8), word(number));
    }
}

pub fn a_verb_out_of_range_is_refused_and_changes_nothing(transport: Transport) {
    let node = Node::start(transport);
    let client = node.admit();
    let faults: [fn(&mut Batch); 7] = [
        |batch| batch.mark(Address(REGION_BYTES), 1),
        |batch| _ = batch.read(Address(REGION_BYTES), 8),
        |batch| _ = batch.read(Address(u64::MAX - 7), 16),
        |batch| batch.write(Address(REGION_BYTES - 8), 16).fill(1),
        |batch| _ = batch.cas(Address(REGION_BYTES), 0, 1),
        |batch| _ = batch.cas(segment(3) + 4, 0, 1),
        |batch| _ = batch.read(segment(3) + 1, 8),
    ];
    for fault in faults {
        for writes_first in [false, true] {
            let (mut lane, mut batch) = (client.lane(), Batch::default());
            if writes_first {
                batch.write(segment(1), 8).fill(1);
            }
            fault(&mut batch);
            let outcome = run(&mut lane, &mut batch);
            assert!(matches!(&outcome, Err(LaneError::Refused(why)) if why.contains("outside")));
            assert!(matches!(swap(&mut lane, segment(1), 0, 1), Err(LaneError::Refused(_))));
        }
    }
    for address in [segment(1), segment(3), Address(REGION_BYTES - 8)] {
        assert_eq!(node.word(address), 0);
    }
}

pub fn racing_swaps_lose_no_update(transport: Transport) {
    let node = Node::start(transport);
    thread::scope(|scope| {
        for mut lane in (0..4).map(|_| node.admit().lane()) {
            scope.spawn(move || {
                let (mut seen, mut wins) = (0, 0);
                while wins < 500 {
                    let found = swap(&mut lane, segment(1), seen, seen + 1).unwrap();
                    wins += u32::from(found == seen);
                    seen = found + u64::from(found == seen);
                }
            });
        }
    });
    assert_eq!(node.word(segment(1)), 2000);
}

/// Has one lane run batches while another's are judged, until it has seen enough change.
fn race(
    transport: Transport,
    write: impl Fn(&mut Batch, u64) + Sync,
    mut observe: impl FnMut(&mut fabric::AnyLane) -> u64 + Send,
) {
    let node = Node::start(transport);
    let (mut writer, mut reader) = (node.admit().lane(), node.admit().lane());
    let failed = AtomicBool::new(false);
    thread::scope(|scope| {
        let observer = scope.spawn(|| {
            let (mut last, mut changes) = (0, 0);
            while changes < 300 && !failed.load(Ordering::Relaxed) {
                let seen = observe(&mut reader);
                (last, changes) = (seen, changes + u32::from(seen != last));
            }
        });
        let mut batch = Batch::default();
        for round in (1..).take_while(|_| !observer.is_finished()) {
            batch.clear();
            write(&mut batch, round);
            failed.store(run(&mut writer, &mut batch).is_err(), Ordering::Relaxed);
        }
    });
    assert!(!failed.into_inner());
}

pub fn a_read_never_tears_a_word(transport: Transport) {
    const SIZES: [u32; 4] = [8, 56, 152, 4104];
    let (mut batch, start) = (Batch::default(), segment(1) + 40);
    let write = |batch: &mut Batch, round: u64| {
        batch.write(start, SIZES[round as usize % 4]).fill((round % 251) as u8);
    };
    race(transport, write, |lane| {
        batch.clear();
        let spans = SIZES.map(|bytes| batch.read(start, bytes));
        run(lane, &mut batch).unwrap();
        for word in spans.iter().flat_map(|&span| batch.data(span).chunks(8)) {
            assert_eq!(word, [word[0]; 8]);
        }
        batch.word(spans[0])
    });
}

pub fn a_swap_never_shows_before_the_write_that_it_follows(transport: Transport) {
    let (slot, record) = (segment(1), segment(2));
    let write = |batch: &mut Batch, round: u64| {
        batch.write(record, 1024).as_chunks_mut().0.fill(round.to_le_bytes());
        batch.cas(slot, round - 1, round);
    };
    race(transport, write, |lane| {
        let named = read_word(lane, slot).unwrap();
        assert!(read_word(lane, record + 1016).unwrap() >= named);
        named
    });
}

pub fn a_wrong_or_void_ticket_opens_no_lane(transport: Transport) {
    let node = Node::start(transport);
    let (client, other) = (node.admit(), node.admit());
    let connector = client.connect().unwrap();
    let (mut wrong_secret, mut wrong_client) = (client.clone(), client.clone());
    wrong_secret.welcome.ticket.secret[15] ^= 1;
    wrong_client.welcome.ticket.client = other.id();
    let mut errors = vec![wrong_secret.try_lane(), wrong_client.try_lane()];
    assert!(connector.open(&mut patiently()).is_ok());
    node.fence(&client);
    errors.push(connector.open(&mut patiently()));
    for error in errors.into_iter().map(Result::unwrap_err) {
        assert!(error.to_string().contains("ticket"), "{error}");
    }
}

pub fn a_client_has_a_bounded_number_of_lanes(transport: Transport) {
    let node = Node::start(transport);
    let connector = node.admit().connect().unwrap();
    let open = || connector.open(&mut patiently());
    let mut lanes: Vec<_> = (0..Host::MAX_LANES_PER_CLIENT).map(|_| open().unwrap()).collect();
    assert!(open().unwrap_err().to_string().contains("at most 256 lanes"));
    assert_eq!(read_word(&mut node.admit().lane(), segment(1)), Ok(0));
    lanes.pop();
    eventually("a closed lane makes room", || open().is_ok());
}

pub fn a_fenced_client_changes_and_reads_nothing_and_others_go_on(transport: Transport) {
    let node = Node::start(transport);
    let (client, other) = (node.admit(), node.admit());
    let (mut writer, mut reader, mut others) = (client.lane(), client.lane(), other.lane());
    assert_eq!(swap(&mut writer, segment(1), 0, 1), Ok(0));
    assert_eq!(node.fence(&client), []);

    let refusal = swap(&mut writer, segment(1), 1, 2).unwrap_err();
    // Only a card cannot tell a batch that came after the fence from one that it cut short.
    assert!(
        transport == Transport::Rdma || matches!(refusal, LaneError::Refused(_)),
        "{refusal:?}"
    );
    assert!(matches!(read_word(&mut reader, segment(1)), Err(LaneError::Refused(_))));
    assert_eq!(swap(&mut others, segment(1), 1, 3), Ok(1));

    node.host().fence(client.id());
    assert_eq!(node.host().poll(), []);
    assert!(!node.host().needs_polling());
    assert_eq!(node.fence(&node.admit()), []);
}

pub fn a_fence_amid_writes_lets_none_through_after_it(transport: Transport) {
    let node = Node::start(transport);
    let bytes = (segment(10).0 - segment(2).0) as usize;
    for _ in 0..20 {
        let client = node.admit();
        thread::scope(|scope| {
            let writer = scope.spawn(|| client.scribble());
            eventually("the client writes", || node.word(segment(2)) != 0);
            if !node.fence(&client).is_empty() {
                node.await_release(&client);
            }
            node.region.write(segment(2), &vec![0; bytes]).unwrap();
            assert_ne!(writer.join().unwrap(), LaneError::TimedOut);
        });
        assert!(node.bytes(segment(2), bytes) == vec![0; bytes]);
    }
}

pub fn a_suspended_client_is_refused_until_it_is_resumed(transport: Transport) {
    let node = Node::start(transport);
    let (client, other) = (node.admit(), node.admit());
    let (mut writer, mut reader, mut idle) = (client.lane(), client.lane(), client.lane());
    assert_eq!(node.suspend(&client), []);

    assert_eq!(swap(&mut writer, segment(1), 0, 1), Err(LaneError::Suspended));
    assert_eq!(read_word(&mut reader, segment(1)), Err(LaneError::Suspended));
    let late = client.try_lane().map(|mut lane| swap(&mut lane, segment(1), 0, 1));
    assert!(
        matches!(late, Ok(Err(LaneError::Suspended)))
            || transport == Transport::Rdma && late.is_err()
    );
    assert_eq!(swap(&mut other.lane(), segment(1), 0, 2), Ok(0));

    node.resume(&client);
    assert_eq!(swap(&mut idle, segment(1), 2, 3), Ok(2));
    assert_eq!(writer.is_dead(), transport == Transport::Rdma);
    let mut writer = if writer.is_dead() { client.lane() } else { writer };
    assert_eq!(swap(&mut writer, segment(1), 3, 4), Ok(3));

    node.suspend(&client);
    assert_eq!(node.fence(&client), []);
    assert!(matches!(read_word(&mut idle, segment(1)), Err(LaneError::Refused(_))));
}

pub fn a_suspension_amid_swaps_stops_them_and_leaves_none_in_doubt(transport: Transport) {
    const WORDS: u32 = 200;
    let node = Node::start(transport);
    let client = node.admit();
    let word = |index: u32| segment(2 + index % 8) + index * 8;
    let all = || Vec::from_iter((0..WORDS).map(|it| node.word(word(it))));
    // Adds one to every word, until it is refused. Returns what it takes the words to be.
    let count = |mut lane: fabric::AnyLane, mut words: Vec<u64>| loop {
        let mut batch = Batch::default();
        let spans = Vec::from_iter(
            (0..).zip(&words).map(|(index, &it)| batch.cas(word(index), it, it + 1)),
        );
        let result = run(&mut lane, &mut batch);
        words
            .iter_mut()
            .zip(spans)
            .for_each(|(it, span)| *it += u64::from(batch.word(span) == *it));
        if let Err(error) = result {
            assert_eq!(error, LaneError::Suspended);
            return words;
        }
    };
    for _ in 0..30 {
        let (lane, before) = (client.lane(), all());
        thread::scope(|scope| {
            let writer = scope.spawn(|| count(lane, before.clone()));
            eventually("the client writes", || node.word(word(0)) != before[0]);
            let is_pinned = !node.suspend(&client).is_empty();
            let (at_suspension, believed) = (all(), writer.join().unwrap());
            assert_eq!(believed, all());
            assert!(is_pinned || at_suspension == believed, "a swap ran after the suspension");
        });
        node.resume(&client);
    }
}

pub fn a_killed_client_pins_nothing(transport: Transport) {
    if let Some(client) = Client::inherited() {
        panic!("the lane ended before its process: {}", client.scribble());
    }
    let node = Node::start(transport);
    let client = node.admit();
    let process = client.spawn(&format!("over_{transport}::a_killed_client_pins_nothing"));
    eventually("the client writes", || node.word(segment(2)) != 0);
    drop(process);
    // An shm lane's lock lasts while any copy of its file does. The host's thread may not yet have
    // closed the one that it sent, and a child of another test has one until it runs its program.
    if !node.fence(&client).is_empty() && transport == Transport::Shm {
        node.await_release(&client);
    }
    assert!(!node.host().needs_polling());
    assert_eq!(swap(&mut node.admit().lane(), segment(1), 0, 1), Ok(0));
}

pub fn dropping_the_host_ends_its_lanes(transport: Transport) {
    let node = Node::start(transport);
    let (region, client) = (node.region.clone(), node.admit());
    let mut lane = client.lane();
    assert_eq!(read_word(&mut lane, segment(1)), Ok(0));
    drop(node);
    assert_eq!(std::sync::Arc::strong_count(&region), 1, "no thread is left to hold the region");
    assert!(matches!(read_word(&mut lane, segment(1)), Err(LaneError::Refused(_))));
}

pub fn a_host_counts_its_cpu_time_and_uses_none_while_idle(transport: Transport) {
    let node = Node::start(transport);
    let (client, idle) = (node.admit(), node.admit());
    let _lane = idle.lane();
    let cpu_micros = || node.host().cpu_micros();
    eventually("the host's threads rest", || {
        let before = cpu_micros();
        thread::sleep(Duration::from_millis(100));
        cpu_micros() == before
    });
    let before = cpu_micros();
    assert_eq!(read_word(&mut client.lane(), segment(1)), Ok(0));
    node.fence(&client);
    eventually("the time is counted", || cpu_micros() > before);
}

pub fn a_reader_changes_nothing_whatever_it_claims(transport: Transport) {
    use layouts::control::Access;
    let serving =
        fabric::Serving { transports: vec![transport], has_readers: true, ..Default::default() };
    let node = Node::with("127.0.0.1:0", &serving).unwrap();
    let (writer, reader) = (node.admit(), node.admit_to(Access::Read));
    assert_eq!(swap(&mut writer.lane(), segment(1), 0, 7), Ok(0));
    assert_eq!(read_word(&mut reader.lane(), segment(1)), Ok(7));

    let mut with_the_writers_keys = reader.clone();
    with_the_writers_keys.welcome.offers = writer.welcome.offers.clone();
    let changes: [fn(&mut Batch); 4] = [
        |batch| batch.mark(segment(1), 1),
        |batch| batch.write(segment(1), 8).fill(1),
        |batch| _ = batch.cas(segment(1), 7, 1),
        |batch| batch.touch((segment(1), 1)),
    ];
    for (client, change) in [&reader, &with_the_writers_keys]
        .into_iter()
        .flat_map(|it| changes.map(|change| (it, change)))
    {
        let mut batch = Batch::default();
        change(&mut batch);
        let was_run = client.try_lane().is_ok_and(|mut lane| run(&mut lane, &mut batch).is_ok());
        assert!(!(was_run && batch.changes_region()) && node.word(segment(1)) == 7);
    }
    let mut lane = reader.lane();
    if let Some(hazards) = lane.mapping() {
        let start = format!("{:x}-", hazards.region().as_ptr().addr());
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(maps.lines().any(|it| it.starts_with(&start) && it.contains(" r--s ")), "{maps}");
    }
    assert_eq!(node.fence(&reader), []);
    assert!(read_word(&mut lane, segment(1)).is_err());
}
