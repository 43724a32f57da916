//! The request distributions: which existing record an operation is for.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use anyhow::Result;
use fastrand::Rng;

use super::{
    key::fnv,
    zipf::{TrueZipf, Zipfian, unit},
};
use crate::config::Properties;

const NAMES: &[&str] =
    &["uniform", "zipfian", "latest", "hotspot", "sequential", "exponential", "truezipf"];
/// The properties that only one distribution uses, and which.
const SETTINGS: [(&str, &str); 5] = [
    ("hotspotdatafraction", "hotspot"),
    ("hotspotopnfraction", "hotspot"),
    ("truezipf.skew", "truezipf"),
    ("exponential.percentile", "exponential"),
    ("exponential.frac", "exponential"),
];
/// The original's "zipfian" ranks this many items, whatever the number of records.
const SCRAMBLED_ITEMS: u64 = 10_000_000_001;
/// Redraws run out only where nearly all of the key space is still to be inserted.
const MOST_DRAWS: usize = 1000;

#[derive(Clone)]
enum Shape {
    Uniform,
    Scrambled { ranks: Zipfian, key_space: u64 },
    Latest(Zipfian),
    Hotspot { hot_records: u64, hot_chance: f64 },
    Sequential(Arc<AtomicU64>),
    Exponential { rate: f64 },
    TrueZipf { ranks: TrueZipf, stride: u64 },
}

/// A distribution over records. Each thread has a clone.
#[derive(Clone)]
pub struct Chooser {
    shape: Shape,
    start: u64,
    count: u64,
}

impl Chooser {
    pub fn read(
        properties: &mut Properties,
        range: &Range<u64>,
        record_count: u64,
        expected_inserts: u64,
    ) -> Result<Self> {
        let count = range.end - range.start;
        let hot_fraction = properties.real("hotspotdatafraction", 0.2, 1.0)?;
        let hot_chance = properties.real("hotspotopnfraction", 0.8, 1.0)?;
        let skew = properties.real("truezipf.skew", 0.99, 100.0)?;
        let mut between = |name, end: f64| {
            properties.parsed(name, format!("a number above 0 and below {end}"), |text| {
                text.parse().ok().filter(|&number| number > 0.0 && number < end)
            })
        };
        let percentile = between("exponential.percentile", 100.0)?.unwrap_or(95.0);
        let fraction = between("exponential.frac", 1e6)?.unwrap_or(0.857_142_857_1);
        let chosen = properties.choice("requestdistribution", NAMES)?;
        for (name, owner) in SETTINGS.into_iter().filter(|it| Some(it.1) != chosen) {
            properties.unused(name, format_args!("it needs requestdistribution={owner}"));
        }
        let shape = match chosen {
            Some("zipfian") => Shape::Scrambled {
                ranks: Zipfian::new(SCRAMBLED_ITEMS),
                key_space: count + expected_inserts + 1,
            },
            Some("latest") => Shape::Latest(Zipfian::new(record_count)),
            Some("hotspot") => {
                Shape::Hotspot { hot_records: (count as f64 * hot_fraction) as u64, hot_chance }
            }
            Some("sequential") => Shape::Sequential(Arc::default()),
            Some("exponential") => Shape::Exponential {
                rate: -(-percentile / 100.0).ln_1p() / (record_count as f64 * fraction),
            },
            Some("truezipf") => {
                Shape::TrueZipf { ranks: TrueZipf::new(count, skew), stride: stride(count) }
            }
            _ => Shape::Uniform,
        };
        Ok(Self { shape, start: range.start, count })
    }

    /// Fills `out` with records below `existing`, which is at least the workload's record count.
    pub fn fill(&mut self, out: &mut [u64], existing: u64, rng: &mut Rng) {
        let (start, count, last) = (self.start, self.count, existing - 1);
        match &mut self.shape {
            Shape::Uniform => out.fill_with(|| start + rng.u64(..count)),
            &mut Shape::Scrambled { ranks, key_space } => {
                let scramble = |rank| start + fnv(rank) % key_space;
                // Short loops let the processor overlap the long chains of several draws.
                out.fill_with(|| ranks.rank(rng));
                out.iter_mut().for_each(|index| *index = scramble(*index));
                for index in out.iter_mut().filter(|index| **index > last) {
                    let mut redraws = (0..MOST_DRAWS).map(|_| scramble(ranks.rank(rng)));
                    *index = redraws.find(|&index| index <= last).unwrap_or(start + *index % count);
                }
            }
            Shape::Latest(ranks) => {
                if ranks.items() != existing {
                    *ranks = Zipfian::new(existing);
                }
                out.fill_with(|| last - ranks.rank(rng));
            }
            &mut Shape::Hotspot { hot_records, hot_chance } => out.fill_with(|| {
                let hot = hot_records == count || (hot_records > 0 && unit(rng) < hot_chance);
                start + rng.u64(if hot { 0..hot_records } else { hot_records..count })
            }),
            Shape::Sequential(next) => {
                let first = next.fetch_add(out.len() as u64, Ordering::Relaxed);
                out.iter_mut().zip(first..).for_each(|(index, nth)| *index = start + nth % count);
            }
            &mut Shape::Exponential { rate } => {
                // Inverting the distribution cut off at `existing` equals redrawing past it.
                let mass = (-rate * existing as f64).exp_m1();
                out.fill_with(|| last.saturating_sub((-(unit(rng) * mass).ln_1p() / rate) as u64));
            }
            &mut Shape::TrueZipf { ranks, stride } => out.fill_with(|| {
                let spread = u128::from(ranks.rank(rng)) * u128::from(stride);
                start + (spread % u128::from(count)) as u64
            }),
        }
    }
}

/// A step that visits each of `count` records once. It keeps the hot ones from being neighbours in
/// the load, and so in the store's memory.
fn stride(count: u64) -> u64 {
    fn gcd(a: u64, b: u64) -> u64 {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    let golden = (count as f64 * 0.618_033_988_75) as u64;
    (golden..count).find(|&stride| gcd(count, stride) == 1).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chooser(name: &str, range: Range<u64>, expected_inserts: u64) -> Chooser {
        let properties = &mut Properties::default();
        properties.set("requestdistribution", name, "the test");
        Chooser::read(properties, &range, range.end, expected_inserts).unwrap()
    }

    /// The percentage of draws that fall on each of `existing` records.
    fn shares(mut chooser: Chooser, existing: u64, draws: usize) -> Vec<f64> {
        let mut drawn = vec![0; draws];
        chooser.fill(&mut drawn, existing, &mut Rng::with_seed(7));
        let mut shares = vec![0.0; existing as usize];
        drawn.into_iter().for_each(|index| shares[index as usize] += 100.0 / draws as f64);
        shares
    }

    #[track_caller]
    fn assert_sum(shares: &[f64], expected: f64, tolerance: f64) {
        let sum: f64 = shares.iter().sum();
        assert!((sum - expected).abs() < tolerance, "{sum}% is not {expected}%");
    }

    #[track_caller]
    fn assert_hottest(mut shares: Vec<f64>, expected: [f64; 3]) {
        shares.sort_by(|a, b| b.total_cmp(a));
        for (top, expected) in [1, 100, 10_000].into_iter().zip(expected) {
            assert_sum(&shares[..top], expected, 0.1);
        }
    }

    // The figures in the next two tests come from the original's Java classes.
    #[test]
    fn zipfian_has_the_originals_hottest_key_and_shares() {
        let shares = shares(chooser("zipfian", 0..1_000_000, 0), 1_000_000, 10_000_000);
        assert_sum(&shares[801_320..][..1], 3.78, 0.03);
        assert_hottest(shares, [3.78, 20.7, 40.1]);
    }

    #[test]
    fn latest_has_the_originals_shares_and_follows_inserts() {
        let shares = shares(chooser("latest", 0..1000, 0), 1_000_000, 10_000_000);
        assert_sum(&shares[999_999..], 6.5, 0.03);
        assert_hottest(shares, [6.5, 35.4, 67.0]);
    }

    #[test]
    fn true_zipf_gives_each_rank_a_record_of_its_own() {
        let shares = shares(chooser("truezipf", 0..100, 0), 100, 200_000);
        assert!(shares.iter().all(|&share| share > 0.1));
        assert_sum(&shares[..1], 18.9, 0.3);
    }

    #[test]
    fn hotspot_exponential_and_uniform_have_their_stated_shares() {
        let shares = |name| shares(chooser(name, 0..7000, 0), 7000, 700_000);
        assert_sum(&shares("hotspot")[..1400], 80.0, 0.3);
        assert_sum(&shares("uniform")[..1400], 20.0, 0.3);
        // 95% of all draws are in the newest 6/7, and 3.03% are past the oldest record.
        assert_sum(&shares("exponential")[1000..], 95.0 / 0.9697, 0.1);
    }

    #[test]
    fn sequential_is_one_wrapping_sequence_for_all_threads() {
        let mut first = chooser("sequential", 5..8, 0);
        let (mut second, mut out, rng) = (first.clone(), [0; 4], &mut Rng::with_seed(1));
        first.fill(&mut out[..2], 8, rng);
        second.fill(&mut out[2..], 8, rng);
        assert_eq!(out, [5, 6, 7, 5]);
    }

    #[test]
    fn no_distribution_chooses_a_record_that_does_not_exist() {
        for name in NAMES {
            for (range, inserts) in [(0..1, 0), (0..2, 1 << 40), (3..10, 50)] {
                let mut drawn = [0; 500];
                let rng = &mut Rng::with_seed(1);
                chooser(name, range.clone(), inserts).fill(&mut drawn, range.end, rng);
                assert!(drawn.iter().all(|&index| index < range.end), "{name} over {range:?}");
            }
        }
    }
}
