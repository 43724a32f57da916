//! Bin packing: which segment each record of a snapshot goes to.
//!
//! Records that are appended in a snapshot's order leave the end of each segment unused, where
//! the store that saved them had filled it. So the segments are planned from all the sizes first.

use std::collections::BTreeMap;

use layouts::snapshot::Bin;

/// How many records there are of each size.
pub type Counts = BTreeMap<u32, u64>;

/// How many choices the search for one full segment may try.
const SEARCH_STEPS: u32 = 4096;

/// The places that are planned for records.
#[derive(Debug)]
pub struct Plan {
    /// For each size, the bins with places of that size, and how many each has left.
    places: BTreeMap<u32, Vec<(usize, u32)>>,
    bins: usize,
}

impl Plan {
    /// The better of two heuristics, and of the `hinted` bins with more for the records that they lack.
    /// No size may exceed `segment_bytes`.
    pub fn new(counts: &Counts, segment_bytes: u32, hinted: Option<Vec<Bin>>) -> Self {
        let hinted = hinted.and_then(|mut bins| {
            bins.extend(pack(unplaced(&bins, counts, segment_bytes)?, segment_bytes, 0));
            Some(bins)
        });
        let found = [0, SEARCH_STEPS].map(|steps| pack(counts.clone(), segment_bytes, steps));
        let bins = found.into_iter().chain(hinted).min_by_key(Vec::len).unwrap_or_default();
        let mut places = BTreeMap::<_, Vec<_>>::new();
        for (number, bin) in bins.iter().enumerate().rev() {
            for (&bytes, &count) in bin.iter().filter(|it| *it.1 > 0) {
                places.entry(bytes).or_default().push((number, count));
            }
        }
        Self { places, bins: bins.len() }
    }

    /// How many segments it takes.
    pub fn bins(&self) -> usize {
        self.bins
    }

    /// The bin of a record. The smallest place that holds it leaves one for each other record.
    pub fn take(&mut self, bytes: u32) -> Option<usize> {
        let (bin, left) = self.places.range_mut(bytes..).find_map(|(_, bins)| {
            bins.pop_if(|it| it.1 == 0);
            bins.last_mut()
        })?;
        *left -= 1;
        Some(*bin)
    }
}

/// The records that have no place of at least their size, such as a head that has gained a run. None
/// unless each bin fits a segment.
fn unplaced(bins: &[Bin], counts: &Counts, segment_bytes: u32) -> Option<Counts> {
    let mut surplus = BTreeMap::<u32, i128>::new();
    for bin in bins {
        let sizes = bin.iter().map(|(&bytes, &count)| u128::from(bytes) * u128::from(count));
        if sizes.sum::<u128>() > segment_bytes.into() {
            return None;
        }
        bin.iter().for_each(|(&it, &count)| *surplus.entry(it).or_default() += i128::from(count));
    }
    counts.iter().for_each(|(&it, &count)| *surplus.entry(it).or_default() -= i128::from(count));
    let (mut spare, mut unplaced) = (0, Counts::new());
    for (&bytes, count) in surplus.iter().rev() {
        spare += count;
        if spare < 0 {
            unplaced.insert(bytes, -std::mem::take(&mut spare) as u64);
        }
    }
    Some(unplaced)
}

/// Fills one bin after another around the largest record left. With no `steps` this is first-fit
/// decreasing, and with some it is minimum bin slack.
fn pack(mut counts: Counts, segment_bytes: u32, steps: u32) -> Vec<Bin> {
    let mut bins = Vec::new();
    while !counts.is_empty() {
        let sizes = counts.iter().rev().map(|(&bytes, &count)| (bytes, count)).collect();
        let bin = fullest_bin(sizes, segment_bytes, steps);
        let repeats = bin.iter().map(|(bytes, &count)| counts[bytes] / u64::from(count)).min();
        let repeats = repeats.expect("the largest record fits a segment");
        for (&bytes, &count) in &bin {
            counts.entry(bytes).and_modify(|it| *it -= repeats * u64::from(count));
        }
        counts.retain(|_, count| *count > 0);
        bins.extend(std::iter::repeat_n(bin, repeats as usize));
    }
    bins
}

/// A depth-first search of `sizes`, which descend, for the bin with the least room left.
fn fullest_bin(sizes: Vec<(u32, u64)>, segment_bytes: u32, steps: u32) -> Bin {
    let (mut chosen, mut room, mut next) = (Vec::<(usize, u32)>::new(), segment_bytes, 0);
    let mut best = (u32::MAX, Vec::new());
    for _ in 0..=steps {
        while let Some(index) = Some(next + sizes[next..].partition_point(|it| it.0 > room))
            .filter(|&it| it < sizes.len())
        {
            let (bytes, available) = sizes[index];
            let count = available.min((room / bytes).into()) as u32;
            chosen.push((index, count));
            (room, next) = (room - count * bytes, index + 1);
        }
        if room < best.0 {
            best = (room, chosen.clone());
        }
        // Give one of the smallest records back, but never the last of the largest.
        let Some((index, count)) = chosen.pop().filter(|&it| it != (0, 1)) else { break };
        if best.0 <= segment_bytes / 1024 {
            break;
        }
        chosen.extend((count > 1).then_some((index, count - 1)));
        (room, next) = (room + sizes[index].0, index + 1);
    }
    best.1.into_iter().map(|(index, count)| (sizes[index].0, count)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Places the records in an order that mixes their sizes, and returns how many bins that took.
    fn bins_taken(counts: &Counts, hinted: Option<Vec<Bin>>) -> usize {
        let mut plan = Plan::new(counts, 1000, hinted);
        let mut used = vec![0; plan.bins()];
        for round in 0..counts.values().copied().max().unwrap() {
            for (&bytes, _) in counts.iter().filter(|it| *it.1 > round) {
                used[plan.take(bytes).expect("each record has a place")] += bytes;
            }
        }
        assert!(used.iter().all(|&it| it <= 1000), "{used:?}");
        used.len()
    }

    #[test]
    fn sizes_that_fill_segments_only_together_are_found_with_no_hint() {
        let counts = Counts::from([(450, 60), (300, 60), (250, 60)]);
        assert_eq!(pack(counts.clone(), 1000, 0).len(), 65);
        assert_eq!(bins_taken(&counts, None), 60);
    }

    #[test]
    fn a_hint_is_followed_where_the_heuristics_fail_even_if_records_have_shrunk() {
        let bins = [[480, 300, 220], [440, 330, 230], [380, 330, 290], [410, 320, 270]];
        let bins = Vec::from_iter((0..100).map(|it| Bin::from(bins[it % 4].map(|size| (size, 1)))));
        let mut counts = Counts::new();
        for &bytes in bins.iter().flat_map(Bin::keys) {
            *counts.entry(if bytes == 300 { 299 } else { bytes }).or_default() += 1;
        }
        assert!(bins_taken(&counts, None) > 100);
        assert_eq!(bins_taken(&counts, Some(bins.clone())), 100);
        *counts.entry(480).or_default() -= 1;
        counts.insert(496, 1);
        assert_eq!(bins_taken(&counts, Some(bins)), 101, "one record has grown");
    }

    #[test]
    fn a_hint_that_lacks_a_place_or_overfills_a_segment_does_no_harm() {
        let counts = Counts::from([(600, 3)]);
        for hint in [vec![Bin::from([(600, 3)])], vec![Bin::from([(600, 1), (400, 1)]); 2]] {
            assert_eq!(bins_taken(&counts, Some(hint)), 3);
        }
    }
}
