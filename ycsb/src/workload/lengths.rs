//! The distributions of a field's length.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use super::zipf::Zipfian;
use crate::config::{Properties, read_text};

/// The longest record that the driver builds.
pub const MAX_BYTES: u64 = 1 << 30;

pub enum Lengths {
    Constant(usize),
    Uniform {
        least: usize,
        most: usize,
    },
    Zipfian {
        least: usize,
        ranks: Zipfian,
    },
    /// Lengths, each with the sum of the weights up to and including its own.
    Histogram(Vec<(usize, u64)>),
}

impl Lengths {
    pub fn read(properties: &mut Properties) -> Result<Self> {
        let names = ["constant", "uniform", "zipfian", "histogram"];
        let name = properties.choice("fieldlengthdistribution", &names)?;
        let most = properties.whole("fieldlength", 100, 0..=MAX_BYTES)?;
        let bound = if matches!(name, Some("uniform" | "zipfian")) { most } else { MAX_BYTES };
        let least = properties.whole("minfieldlength", most.min(1), 0..=bound)?;
        let file = properties.text("fieldlengthhistogram").unwrap_or("hist.txt".into());
        let unused: &[_] = match name {
            Some("uniform" | "zipfian") => &["fieldlengthhistogram"],
            Some("histogram") => &["fieldlength", "minfieldlength"],
            _ => &["minfieldlength", "fieldlengthhistogram"],
        };
        for setting in unused {
            let chosen = name.unwrap_or("constant");
            properties.unused(setting, format_args!("fieldlengthdistribution is {chosen}"));
        }
        Ok(match name {
            Some("uniform") => Self::Uniform { least: least as usize, most: most as usize },
            Some("zipfian") => {
                Self::Zipfian { least: least as usize, ranks: Zipfian::new(most - least + 1) }
            }
            Some("histogram") => read_text(Path::new(&file))
                .and_then(|text| Self::histogram(&text))
                .with_context(|| format!("cannot read the fieldlengthhistogram {file:?}"))?,
            _ => Self::Constant(most as usize),
        })
    }

    /// Reads `BlockSize N`, then lines of `BUCKET WEIGHT`. Bucket 0 is one block long.
    fn histogram(text: &str) -> Result<Self> {
        let mut rows = (1..).zip(text.lines()).filter(|(_, row)| !row.trim().is_empty());
        let pair = |row: &'_ str| {
            let (first, second) = row.trim().split_once(char::is_whitespace)?;
            Some((first.to_owned(), u64::from(second.trim().parse::<u32>().ok()?)))
        };
        let (_, block) = (rows.next().and_then(|(_, row)| pair(row)))
            .filter(|(word, _)| word == "BlockSize")
            .context("its first line must be \"BlockSize\" and a number of bytes")?;
        let (mut buckets, mut sum) = (Vec::new(), 0);
        for (line, row) in rows {
            let (bucket, weight) = pair(row)
                .and_then(|(bucket, weight)| Some((bucket.parse::<u32>().ok()?, weight)))
                .with_context(|| format!("line {line}: expected a bucket and its weight"))?;
            let length = (u64::from(bucket) + 1) * block;
            ensure!(length <= MAX_BYTES, "line {line}: a field of {length} bytes is over 1 GiB");
            if weight > 0 {
                sum += weight;
                buckets.push((length as usize, sum));
            }
        }
        ensure!(sum > 0, "no bucket has a weight above 0");
        Ok(Self::Histogram(buckets))
    }

    #[inline]
    pub fn draw(&self, rng: &mut Rng) -> usize {
        match *self {
            Self::Constant(length) => length,
            Self::Uniform { least, most } => rng.usize(least..=most),
            Self::Zipfian { least, ranks } => least + ranks.rank(rng) as usize,
            Self::Histogram(ref buckets) => {
                let drawn = rng.u64(..buckets[buckets.len() - 1].1);
                buckets[buckets.partition_point(|&(_, sum)| sum <= drawn)].0
            }
        }
    }

    pub fn most(&self) -> usize {
        match *self {
            Self::Constant(most) | Self::Uniform { most, .. } => most,
            Self::Zipfian { least, ranks } => least + ranks.items() as usize - 1,
            Self::Histogram(ref buckets) => buckets.iter().fold(0, |most, b| most.max(b.0)),
        }
    }

    /// The mean of a fixed sample.
    pub fn typical(&self) -> usize {
        let rng = &mut Rng::with_seed(0);
        (0..4096).map(|_| self.draw(rng) as u64).sum::<u64>().div_ceil(4096) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_histogram_gives_its_lengths_by_weight() {
        let lengths = Lengths::histogram("BlockSize\t10\n0\t3\n1\t0\n4\t1\n").unwrap();
        let rng = &mut Rng::with_seed(1);
        assert!((0..100).all(|_| [10, 50].contains(&lengths.draw(rng))));
        assert_eq!(lengths.most(), 50);
        assert!((19..=21).contains(&lengths.typical()));
    }

    #[test]
    fn a_bad_histogram_is_refused_with_the_reason() {
        for (text, reason) in
            [("0\t1", "first line"), ("BlockSize 1\n\n0 x", "line 3"), ("BlockSize 1", "no bucket")]
        {
            assert!(Lengths::histogram(text).err().unwrap().to_string().contains(reason));
        }
    }
}
