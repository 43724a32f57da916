//! Builds, changes and checks the values that are stored.
//!
//! A record of one field is just that field's bytes. With several, each is a little-endian `u32`
//! length and then its bytes. Fields are printable ASCII: a slice of a random pool or, under
//! `dataintegrity`, a function of the key and the field's number.

use std::ops::Range;

use anyhow::Result;
use fastrand::Rng;
use layouts::xxh3;

use super::lengths::{Lengths, MAX_BYTES};
use crate::config::Properties;

const LENGTH_BYTES: usize = size_of::<u32>();
/// How many places in the pool a field may start at. Few, to leave the processor's cache alone.
const POOL_STARTS: usize = 4096;

/// A buffer that holds one value at a time.
#[derive(Default)]
pub struct Value {
    /// Where the value is in the pool, if it needed no copy.
    pooled: Option<Range<usize>>,
    built: Vec<u8>,
}

/// The shape of a workload's records.
pub struct Records {
    fields: usize,
    lengths: Lengths,
    pool: Vec<u8>,
    /// Values are predictable, and reads check them.
    pub integrity: bool,
    /// An update changes one field of several, so it must read the record first.
    pub partial_updates: bool,
}

impl Records {
    pub fn read(properties: &mut Properties) -> Result<Self> {
        let fields = properties.whole("fieldcount", 10, 1..=1 << 20)?;
        let lengths = Lengths::read(properties)?;
        if fields * lengths.most() as u64 > MAX_BYTES {
            let problem = format!("{fields} such fields are over 1 GiB; lower it or fieldcount");
            return Err(properties.error("fieldlength", problem));
        }
        let integrity = properties.flag("dataintegrity")?;
        if integrity && !matches!(lengths, Lengths::Constant(_)) {
            return Err(properties.error("dataintegrity", "needs fieldlengthdistribution=constant"));
        }
        let mut pool = Vec::new();
        append_pattern(&mut pool, 0, POOL_STARTS + lengths.most());
        let partial_updates = !properties.flag("writeallfields")? && fields > 1;
        Ok(Self { fields: fields as usize, lengths, pool, integrity, partial_updates })
    }

    /// About the mean size of a value.
    pub fn typical_bytes(&self) -> usize {
        self.fields * (self.lengths.typical() + if self.fields > 1 { LENGTH_BYTES } else { 0 })
    }

    #[inline]
    pub fn bytes<'a>(&'a self, value: &'a Value) -> &'a [u8] {
        value.pooled.clone().map_or(&value.built, |range| &self.pool[range])
    }

    /// Makes `value` a whole new record.
    #[inline]
    pub fn build(&self, value: &mut Value, key: &[u8], rng: &mut Rng) {
        value.pooled = self.is_pooled().then(|| self.random_field(rng));
        if value.pooled.is_none() {
            value.built.clear();
            (0..self.fields).for_each(|field| self.append(&mut value.built, key, field, rng));
        }
    }

    /// Whether a whole record is a slice of the pool.
    #[inline]
    pub fn is_pooled(&self) -> bool {
        self.fields == 1 && !self.integrity
    }

    /// A new record, if records [are pooled](Self::is_pooled).
    #[inline]
    pub fn pooled(&self, rng: &mut Rng) -> &[u8] {
        &self.pool[self.random_field(rng)]
    }

    pub fn choose_field(&self, rng: &mut Rng) -> usize {
        rng.usize(..self.fields)
    }

    /// Makes `value` a copy of `old` with a new `field`. False if `old` is not such a record.
    pub fn change(
        &self,
        value: &mut Value,
        old: &[u8],
        key: &[u8],
        field: usize,
        rng: &mut Rng,
    ) -> bool {
        let skip = |rest, fields| (0..fields).try_fold(rest, |rest, _| Some(self.split(rest)?.1));
        let Some(from) = skip(old, field) else { return false };
        let Some(after) = skip(from, 1) else { return false };
        value.pooled = None;
        value.built.clear();
        value.built.extend_from_slice(&old[..old.len() - from.len()]);
        self.append(&mut value.built, key, field, rng);
        value.built.extend_from_slice(after);
        skip(after, self.fields - field - 1).is_some_and(<[u8]>::is_empty)
    }

    /// Whether `record` is exactly what `dataintegrity` stores under `key`.
    pub fn verify(&self, key: &[u8], record: &[u8]) -> bool {
        let rest = (0..self.fields).try_fold(record, |rest, field| {
            let (bytes, rest) = self.split(rest)?;
            let sound = bytes.len() == self.lengths.most() && is_pattern(bytes, seed(key, field));
            sound.then_some(rest)
        });
        rest.is_some_and(<[u8]>::is_empty)
    }

    #[inline]
    fn random_field(&self, rng: &mut Rng) -> Range<usize> {
        let start = rng.u64(..) as usize % POOL_STARTS;
        start..start + self.lengths.draw(rng)
    }

    fn append(&self, out: &mut Vec<u8>, key: &[u8], field: usize, rng: &mut Rng) {
        let random = self.random_field(rng);
        if self.fields > 1 {
            out.extend_from_slice(&(random.len() as u32).to_le_bytes());
        }
        if self.integrity {
            append_pattern(out, seed(key, field), random.len());
        } else {
            out.extend_from_slice(&self.pool[random]);
        }
    }

    /// The first field, and what follows it.
    fn split<'a>(&self, record: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        if self.fields == 1 {
            return Some((record, &[]));
        }
        let (length, rest) = record.split_first_chunk()?;
        rest.split_at_checked(u32::from_le_bytes(*length) as usize)
    }
}

fn seed(key: &[u8], field: usize) -> u64 {
    xxh3::hash(key).wrapping_add((field as u64) << 32)
}

/// The `nth` eight bytes of a pattern, each from `0` to `o`.
#[inline]
fn word(seed: u64, nth: usize) -> [u8; 8] {
    let state = seed.wrapping_add(nth as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let product = u128::from(state) * u128::from(state ^ 0x8bb8_4b93_962e_acc9);
    let random = (product >> 64) as u64 ^ product as u64;
    ((random & u64::from_ne_bytes([63; 8])) + u64::from_ne_bytes([b'0'; 8])).to_le_bytes()
}

fn append_pattern(out: &mut Vec<u8>, seed: u64, length: usize) {
    let end = out.len() + length;
    out.extend((0..length.div_ceil(8)).flat_map(|nth| word(seed, nth)));
    out.truncate(end);
}

fn is_pattern(bytes: &[u8], seed: u64) -> bool {
    let (words, tail) = bytes.as_chunks();
    words.iter().enumerate().all(|(nth, &found)| found == word(seed, nth))
        && word(seed, words.len()).starts_with(tail)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn records(settings: &[(&str, &str)]) -> Records {
        let properties = &mut Properties::default();
        settings.iter().for_each(|(name, value)| properties.set(name, value, "the test"));
        Records::read(properties).unwrap()
    }

    fn built(records: &Records) -> Vec<u8> {
        let mut value = Value::default();
        records.build(&mut value, b"user1", &mut Rng::with_seed(1));
        records.bytes(&value).to_vec()
    }

    #[test]
    fn a_record_of_one_field_is_just_its_bytes() {
        for integrity in ["false", "true"] {
            let value = built(&records(&[("fieldcount", "1"), ("dataintegrity", integrity)]));
            assert_eq!(value.len(), 100);
            assert!(value.iter().all(u8::is_ascii_graphic));
        }
    }

    #[test]
    fn verification_sees_any_changed_byte_wrong_length_or_wrong_key() {
        for fields in ["1", "3"] {
            let records = records(&[("fieldcount", fields), ("dataintegrity", "true")]);
            let good = built(&records);
            assert!(records.verify(b"user1", &good));
            assert!(!records.verify(b"user2", &good));
            assert!(!records.verify(b"user1", &[&good[..], b"0"].concat()));
            for at in 0..good.len() {
                let mut bad = good.clone();
                bad[at] ^= 1;
                assert!(!records.verify(b"user1", &bad) && !records.verify(b"user1", &good[..at]));
            }
        }
    }

    #[test]
    fn a_change_replaces_one_field_and_refuses_other_shapes() {
        let records = records(&[("fieldcount", "3"), ("fieldlengthdistribution", "uniform")]);
        let fields = |mut rest: &[u8]| {
            [(); 3].map(|()| {
                let field;
                (field, rest) = records.split(rest).unwrap();
                field.to_vec()
            })
        };
        let (old, value, rng) = (built(&records), &mut Value::default(), &mut Rng::with_seed(2));
        for field in 0..3 {
            assert!(records.change(value, &old, b"user1", field, rng));
            let (before, after) = (fields(&old), fields(records.bytes(value)));
            assert!((0..3).all(|nth| (before[nth] != after[nth]) == (nth == field)));
            for bad in [&old[..old.len() - 1], &[&old[..], &old].concat(), b"", b"text"] {
                assert!(!records.change(value, bad, b"user1", field, rng));
            }
        }
    }
}
