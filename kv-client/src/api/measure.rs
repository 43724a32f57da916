//! Measures a client for the programs and the tests.
//!
//! `kv doctor` has raw READs of the region timed. The bytes that are read mean nothing, so an empty store and a read-only token will do. No verb
//! changes the region, and each round trip has its own pinned section, so no retirement waits long.

use std::time::{Duration, Instant};

use layouts::SegmentId;

use crate::{Client, Cost, Error, runtime::block_on};

/// Each measurement starts no round trip after this long, once it has the fewest.
const SPAN: Duration = Duration::from_millis(200);
const FEWEST_TRIPS: usize = 3;
const LATENCY_TRIPS: usize = 101;
/// No segment of a real store is smaller.
const LARGE_READ_BYTES: u32 = 64 << 10;
/// So many are in flight at once, which is all that a ConnectX queue pair allows.
const LARGE_READS: u32 = 16;

impl Client {
    /// What the cleaning jobs of its session have cost at the transport. On `shm` that leaves out lookups.
    #[doc(hidden)]
    pub fn cleaning_cost(&self) -> Cost {
        let cost = self.route.with_connected(|it| it.session().control().cleaning_cost);
        cost.unwrap_or_default()
    }

    /// The memory of its session's page copies, and of its address cache.
    #[doc(hidden)]
    pub fn cached_bytes(&self) -> [usize; 2] {
        let bytes =
            self.route.with_connected(|it| it.session().caches.as_ref().map(|it| it.bytes()));
        bytes.flatten().unwrap_or_default()
    }

    /// The median time of a READ of one word, and how many were timed.
    #[doc(hidden)]
    pub fn measure_latency(&self) -> Result<(Duration, usize), Error> {
        let mut times = Vec::from_iter(self.time_trips(1, 8, LATENCY_TRIPS)?.iter().map(|it| it.0));
        times.sort_unstable();
        Ok((times[times.len() / 2], times.len()))
    }

    /// The bytes a second that one lane READs, a mebibyte at a time.
    #[doc(hidden)]
    pub fn measure_bandwidth(&self) -> Result<f64, Error> {
        let trips = self.time_trips(LARGE_READS, LARGE_READ_BYTES, usize::MAX)?;
        let time: Duration = trips.iter().map(|it| it.0).sum();
        Ok(trips.iter().map(|it| f64::from(it.1)).sum::<f64>() / time.as_secs_f64())
    }

    /// The time and the bytes of each of up to `most` round trips.
    fn time_trips(
        &self,
        reads: u32,
        bytes: u32,
        most: usize,
    ) -> Result<Vec<(Duration, u32)>, Error> {
        // The first trip grows the lane's buffer, which a card must then register.
        self.time_trip(reads, bytes)?;
        let (began, mut trips) = (Instant::now(), Vec::new());
        while trips.len() < FEWEST_TRIPS || trips.len() < most && began.elapsed() < SPAN {
            trips.push(self.time_trip(reads, bytes)?);
        }
        Ok(trips)
    }

    fn time_trip(&self, reads: u32, bytes: u32) -> Result<(Duration, u32), Error> {
        self.with_worker(|worker| {
            block_on(worker.pinned(async |section| {
                let geometry = &section.cx.session.geometry;
                let bytes = bytes.min(geometry.segment_bytes());
                section.batch.clear();
                for read in 0..reads {
                    let segment = SegmentId(read % geometry.segments());
                    section.batch.read(geometry.segment_start(segment), bytes);
                }
                let began = Instant::now();
                section.round_trip().await?;
                Ok((began.elapsed(), reads * bytes))
            }))
        })
    }
}
