//! A region whose bytes have gone bad.

use std::{
    net::SocketAddr,
    panic,
    pin::pin,
    sync::atomic::{AtomicBool, Ordering},
    task::{Context, Poll, Waker},
    thread,
    time::Duration,
};

use anyhow::Result;
use fabric::{AnyLane, Batch, Connector, Deadline, Lane};
use farkv_tests::{
    data,
    harness::{PATIENCE, Target, eventually},
};
use kv_client::{Call, Client, Damage, Error, Replies, Reply, Transport};
use layouts::{
    Address, Geometry, Shape,
    control::{Opening, Welcome},
    index::Slot,
    record::HEADER_BYTES,
};

use crate::{Ended, MIB, scaled, shaped_node, value_of};

over!([shm, tcp, rdma]:
    a_flipped_bit_makes_one_key_corrupt_until_it_is_put_or_deleted,
    a_flipped_bit_in_an_empty_slot_stops_no_insert,
    a_key_in_two_slots_is_scanned_once_and_found_by_a_check,
    a_flipped_bit_anywhere_in_a_large_value_makes_it_corrupt,
    garbage_in_the_region_causes_no_panic_and_no_wrong_value,
);

/// A session and a lane as a client has them, and a copy of the region as it was at first. It
/// acknowledges nothing, so no memory is reused until it is dropped.
struct Meddler {
    lane: AnyLane,
    bytes: Vec<u8>,
    _session: fabric::control::Stream,
}

impl Meddler {
    fn open(target: &Target) -> Result<Self> {
        let (node, deadline) =
            (&target.address.parse::<SocketAddr>()?.into(), &mut Deadline::after(PATIENCE));
        let (session, welcome) =
            fabric::control::open::<Welcome>(node, &Opening::Session, deadline)?;
        let shape = welcome.admission.shape;
        let connector = Connector::new(
            node,
            &welcome,
            Geometry::new(shape)?,
            target.transport,
            &Default::default(),
            deadline,
        )?;
        let mut this =
            Self { lane: connector.open(deadline)?, bytes: Vec::new(), _session: session };
        let mut batch = Batch::default();
        let span = batch.read(Address(0), shape.region_bytes as u32);
        this.run(&mut batch)?;
        this.bytes = batch.data(span).to_vec();
        Ok(this)
    }

    fn run(&mut self, batch: &mut Batch) -> Result<()> {
        let deadline = &mut Deadline::after(PATIENCE);
        match pin!(self.lane.run(batch, deadline)).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => Ok(result?),
            Poll::Pending => unreachable!("a real lane waits inside its calls"),
        }
    }

    /// Changes the word that holds the byte at an offset.
    fn change(&mut self, offset: usize, change: impl FnOnce(u64) -> u64) -> Result<()> {
        let (start, mut batch) = (offset / 8 * 8, Batch::default());
        let word = change(u64::from_le_bytes(self.bytes[start..start + 8].try_into()?));
        batch.write(Address(start as u64), 8).copy_from_slice(&word.to_le_bytes());
        self.run(&mut batch)
    }

    /// Where the record is of a key that was written once.
    fn record_of(&self, key: &str) -> usize {
        let mut records = (0..self.bytes.len()).step_by(Address::ALIGN as usize);
        let has_key = |&at: &usize| self.bytes[at + HEADER_BYTES..].starts_with(key.as_bytes());
        records.find(has_key).expect("the key is in the region")
    }

    /// Flips a bit of a byte in that record.
    fn flip(&mut self, key: &str, byte: usize) -> Result<()> {
        let offset = self.record_of(key) + byte;
        self.change(offset, |word| word ^ 4 << (offset % 8 * 8))
    }
}

/// A READ of a sound page can show this too, if the key expires and is put again meanwhile.
fn a_key_in_two_slots_is_scanned_once_and_found_by_a_check(transport: Transport) -> Result<()> {
    let (_node, target) = shaped_node(transport, Shape::new(4 * MIB, 1))?;
    let (client, key) = (target.client()?, "the only key");
    client.put(key, "value")?;
    let mut meddler = Meddler::open(&target)?;
    let record = Address(meddler.record_of(key) as u64);
    let mut words =
        meddler.bytes.as_chunks().0.iter().map(|it| Slot(u64::from_le_bytes(*it))).enumerate();
    let (index, slot) = words.find(|it| it.1.is_live() && it.1.address() == record).unwrap();
    meddler.change(8 * (index + 1), |_| slot.0)?;
    assert_eq!(client.scan("").collect::<Result<Vec<_>, _>>()?, [key.as_bytes()]);
    assert_eq!(client.check()?.damage, [Damage::DuplicateKey(key.into())]);
    Ok(())
}

/// Keys that are named for the part of their record that is damaged, and a byte of that part.
const FLIPS: [(&str, usize); 8] = [
    ("bad head check", 0),
    ("bad checksum", 5),
    ("bad version", 8),
    ("bad key length", 16),
    ("bad value length", 18),
    ("bad large length", 20),
    ("bad key bytes", HEADER_BYTES + 2),
    ("bad value bytes", HEADER_BYTES + 80),
];

/// Fails unless exactly the flipped keys are corrupt. Returns where their records are.
fn damaged_addresses(client: &Client) -> Result<Vec<u64>> {
    for (key, _) in FLIPS {
        assert!(matches!(client.get(key), Err(Error::Corrupt(_))), "{key}: {:?}", client.get(key));
    }
    let damage = client.check()?.damage;
    assert_eq!(damage.len(), FLIPS.len(), "{damage:?}");
    let address = |damage| match damage {
        Damage::Record { address, key: Some(key) }
            if FLIPS.iter().any(|it| it.0.as_bytes() == key) =>
        {
            address
        }
        other => panic!("{other}"),
    };
    Ok(damage.into_iter().map(address).collect())
}

fn a_flipped_bit_makes_one_key_corrupt_until_it_is_put_or_deleted(
    transport: Transport,
) -> Result<()> {
    let (_node, target) = shaped_node(transport, Shape::new(4 * MIB, 1))?;
    let client = target.client()?;
    // Each has a sound neighbour on both sides, and the rest of their segment soon dies.
    for (number, (key, _)) in (0..).zip(FLIPS) {
        data::put(&client, [number], data::sized(100))?;
        client.put(key, [b'v'; 100])?;
    }
    data::put(&client, 8..10, data::sized(100))?;
    let mut meddler = Meddler::open(&target)?;
    FLIPS.iter().try_for_each(|&(key, byte)| meddler.flip(key, byte))?;
    drop(meddler);

    let at_first = damaged_addresses(&client)?;
    data::verify(&client, 0..10, data::sized(100))?;
    Ended::of(target.kv().args(["get", "bad value bytes"])).failed_with("corrupt");
    let check = Ended::of(target.kv().arg("check"));
    assert_eq!(check.status, Some(1));
    assert!(check.text().contains("\"bad value bytes\"") && check.text().ends_with("faults=8\n"));

    eventually("cleaning has moved every damaged record", || {
        data::put(&client, (5000..5008).cycle().take(100), data::sized(20_000))?;
        Ok(damaged_addresses(&client)?.iter().all(|address| !at_first.contains(address)))
    })?;
    data::put(&client, 10..2500, data::sized(100))?;
    assert!(client.stats()?.index_bytes >= 4 * 8192);
    let newcomer = target.client()?;
    for client in [&client, &newcomer] {
        damaged_addresses(client)?;
        data::verify(client, 0..2500, data::sized(100))?;
    }
    assert_eq!(client.scan("").collect::<Result<Vec<_>, _>>()?.len(), 2508 + FLIPS.len());

    for (index, (key, _)) in FLIPS.into_iter().enumerate() {
        // By either call, with the slot cached and not.
        let healer = [&client, &target.client()?][index / 2 % 2].clone();
        let healed = (index % 2 == 0).then(|| b"healed".to_vec());
        match &healed {
            Some(value) => _ = healer.put(key, value)?,
            None => assert!(healer.delete(key)?, "{key}"),
        }
        assert_eq!(value_of(&newcomer, key)?, healed, "{key}");
    }
    target.check()
}

fn a_flipped_bit_in_an_empty_slot_stops_no_insert(transport: Transport) -> Result<()> {
    let shape = Shape::new(4 * MIB, 1);
    let ((_node, target), geometry) = (shaped_node(transport, shape)?, Geometry::new(shape)?);
    let page = geometry.segment_start(layouts::region::FIRST_PAGE_SEGMENT);
    let mut meddler = Meddler::open(&target)?;
    for bucket in 0..shape.buckets {
        meddler.change(geometry.bucket_address(page, bucket).0 as usize, |_| 1 << (bucket % 48))?;
    }
    drop(meddler);

    let client = target.client()?;
    data::put(&client, 0..100, data::sized(20))?;
    data::verify(&client, 0..100, data::sized(20))?;
    target.check()
}

fn garbage_in_the_region_causes_no_panic_and_no_wrong_value(transport: Transport) -> Result<()> {
    // A panic in one of a client's own threads would otherwise pass unseen.
    static PANICKED: AtomicBool = AtomicBool::new(false);
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let is_products = thread::current().name().is_some_and(|it| it.starts_with("farkv-"));
        PANICKED.fetch_or(is_products, Ordering::Relaxed);
        report(panic);
    }));
    let mut errors = 0;
    for seed in 0..scaled(transport, 9, 3) {
        errors += survive_garbage(transport, seed)?;
        assert!(!PANICKED.load(Ordering::Relaxed), "with seed {seed}");
    }
    assert!(errors > 0, "no garbage was noticed");
    Ok(())
}

/// Returns how many calls failed.
fn survive_garbage(transport: Transport, seed: u64) -> Result<usize> {
    let shape = Shape::new(4 * MIB, seed);
    let (node, target) = shaped_node(transport, shape)?;
    let geometry = Geometry::new(shape)?;
    data::put(&target.client()?, 0..1500, data::sized(20))?;
    let brief = |options: kv_client::Options| options.timeout(Duration::from_secs(2));
    let warm = target.client_with(brief)?;
    data::verify(&warm, 0..500, data::sized(20))?;

    // Only words in use matter: those of the directory, or of pages and records.
    let (mut meddler, mut rng) = (Meddler::open(&target)?, fastrand::Rng::with_seed(seed));
    let directory = geometry.node_address(layouts::index::TrieNode::ROOT).0 as usize;
    let log = geometry.segment_start(layouts::SegmentId(0)).0 as usize;
    let (part, words) = if seed % 3 == 2 { (directory..log, 1) } else { (log..4 << 20, 600) };
    let used: Vec<_> = part.step_by(8).filter(|&at| meddler.bytes[at..at + 8] != [0; 8]).collect();
    for _ in 0..words {
        let (at, from) = (used[rng.usize(..used.len())], used[rng.usize(..used.len())]);
        let another = u64::from_le_bytes(meddler.bytes[from..from + 8].try_into()?);
        meddler.change(at, |word| {
            [rng.u64(..), word ^ 1 << rng.u32(..64), another, 0][rng.usize(..4)]
        })?;
    }
    drop(meddler);

    let (mut errors, mut replies) = (0, Replies::default());
    for client in [Ok(warm), target.client_with(brief)].into_iter().flatten() {
        let mut read_all = || {
            let keys: Vec<_> = (0..1500).map(|number| data::key(number).into_bytes()).collect();
            client.batch(&keys.iter().map(|key| Call::get(key)).collect::<Vec<_>>(), &mut replies);
            for (number, reply) in (0..).zip(replies.iter()) {
                match reply {
                    Ok(Reply::Value { value, .. }) => assert_eq!(value, data::sized(20)(number)),
                    other => errors += usize::from(other.is_err()),
                }
            }
        };
        read_all();
        // Whatever these come to, they split damaged pages and clean damaged segments.
        _ = data::put(&client, 2000..3500, data::sized(20));
        _ = data::put(&client, (5000..5008).cycle().take(250), data::sized(20_000));
        _ = (client.scan("").count(), client.stats(), client.check());
        read_all();
    }
    node.stop()?;
    Ok(errors)
}

fn a_flipped_bit_anywhere_in_a_large_value_makes_it_corrupt(transport: Transport) -> Result<()> {
    // The size, the manifest, the front in the record, and each of two whole segments.
    for (in_record, place) in
        [(true, 22), (true, 58), (false, 100), (false, 30_000), (false, 149_000)]
    {
        let (_node, target) = shaped_node(transport, Shape::new(4 * MIB, 1))?;
        let (client, value) = (target.client()?, data::value(0, 0, 150_000));
        client.put("large key", &value)?;
        let mut meddler = Meddler::open(&target)?;
        let find =
            |part: &[u8]| meddler.bytes.windows(part.len()).position(|it| it == part).unwrap();
        let offset = if in_record {
            find(b"large key") - HEADER_BYTES - 8 + place
        } else {
            find(&value[place..][..16])
        };
        meddler.change(offset, |word| word ^ 1 << (offset % 8 * 8))?;
        drop(meddler);

        let mut buffer = Vec::new();
        assert!(
            matches!(client.get_into("large key", &mut buffer), Err(Error::Corrupt(_))),
            "{place}"
        );
        assert_eq!((buffer.len(), client.check()?.faults), (0, 1), "{place}");
        assert!(client.delete("large key")?);
        client.put("largest", vec![0; 45 << 16])?;
        data::fill(&client, 0, data::sized(60_000))?;
        assert_eq!(target.stats()?.large_bytes, 45 << 16, "{place}");
    }
    Ok(())
}
