//! The original's key names: `user`, then a record's index or its hash in decimal.

use anyhow::Result;

use crate::config::Properties;

const PREFIX: &[u8; 4] = b"user";
const MOST_DIGITS: usize = 20;
/// Of four bytes each: room for the prefix, then the digits.
const GROUPS: usize = 1 + MOST_DIGITS / 4;

/// The original's hash: 64-bit FNV-1a, then the absolute value.
#[inline]
pub fn fnv(number: u64) -> u64 {
    const PRIME: u64 = 0x100_0000_01b3;
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(PRIME);
    let [low @ .., fifth, sixth, seventh, eighth] = number.to_le_bytes();
    let hash = low.into_iter().fold(0xcbf2_9ce4_8422_2325, step);
    let hash = match number >> 40 {
        // A zero byte only multiplies, so the last four steps are nearly always one.
        0 => (hash ^ u64::from(fifth)).wrapping_mul(PRIME.wrapping_pow(4)),
        _ => [fifth, sixth, seventh, eighth].into_iter().fold(hash, step),
    };
    hash.cast_signed().unsigned_abs()
}

/// How records are named.
#[derive(Clone, Copy)]
pub struct Naming {
    hashed: bool,
    least_digits: usize,
}

impl Naming {
    pub fn read(properties: &mut Properties) -> Result<Self> {
        Ok(Self {
            hashed: properties.choice("insertorder", &["hashed", "ordered"])? != Some("ordered"),
            least_digits: properties.whole("zeropadding", 1, 0..=4092)? as usize,
        })
    }

    /// The number in the name of record `index`.
    #[inline]
    pub fn number(self, index: u64) -> u64 {
        if self.hashed { fnv(index) } else { index }
    }

    /// Whether [`Decimals`] has room for a whole name.
    pub fn is_short(self) -> bool {
        self.least_digits <= MOST_DIGITS
    }

    /// The length of the longest name among `records` records.
    pub fn most_bytes(self, records: u64) -> usize {
        let largest = if self.hashed { i64::MAX as u64 } else { records };
        PREFIX.len() + digit_count(largest).max(self.least_digits)
    }
}

/// A buffer that holds one key at a time.
pub struct Key {
    /// The key is at the end.
    buffer: Box<[u8]>,
    start: usize,
    least_digits: usize,
}

impl Key {
    pub fn new(Naming { least_digits, .. }: Naming) -> Self {
        let buffer = vec![b'0'; PREFIX.len() + least_digits.max(MOST_DIGITS)].into();
        Self { buffer, start: 0, least_digits }
    }

    /// Becomes the key with the `nth` of these [numbers](Naming::number).
    #[inline]
    pub fn set<const N: usize>(&mut self, numbers: &Decimals<N>, nth: usize) {
        let end = self.buffer.len();
        self.start = end - usize::from(numbers.digits[nth]).max(self.least_digits) - PREFIX.len();
        self.buffer[end - MOST_DIGITS..].copy_from_slice(numbers.text[nth][1..].as_flattened());
        self.buffer[self.start..][..PREFIX.len()].copy_from_slice(PREFIX);
    }

    /// Becomes the key with one number.
    #[inline]
    pub fn set_one(&mut self, number: u64) {
        let mut one = Decimals::<1>::new();
        one.convert(&[number]);
        self.set(&one, 0);
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }
}

/// Up to `N` numbers in decimal. Converting many at once lets the compiler use vectors.
pub struct Decimals<const N: usize> {
    /// Each number in base 10,000.
    groups: [[u16; GROUPS]; N],
    /// With leading zeros.
    text: [[[u8; 4]; GROUPS]; N],
    digits: [u8; N],
}

impl<const N: usize> Decimals<N> {
    pub fn new() -> Self {
        Self { groups: [[0; GROUPS]; N], text: [[[0; 4]; GROUPS]; N], digits: [0; N] }
    }

    #[inline]
    pub fn convert(&mut self, numbers: &[u64]) {
        const EIGHT: u64 = 100_000_000;
        for ((&number, groups), digits) in
            numbers.iter().zip(&mut self.groups).zip(&mut self.digits)
        {
            let (high, low) = (number / EIGHT, (number % EIGHT) as u32);
            let (top, middle) = ((high / EIGHT) as u32, (high % EIGHT) as u32);
            let halves = |eight: u32| ((eight / 10_000) as u16, (eight % 10_000) as u16);
            let (middle, low) = (halves(middle), halves(low));
            *groups = [0, top as u16, middle.0, middle.1, low.0, low.1];
            *digits = digit_count(number) as u8;
        }
        let groups = self.groups[..numbers.len()].as_flattened();
        for (&group, text) in groups.iter().zip(self.text.as_flattened_mut()) {
            let pair = |n: u16| u32::from((n / 10) | ((n % 10) << 8) | 0x3030);
            *text = (pair(group / 100) | (pair(group % 100) << 16)).to_le_bytes();
        }
    }

    /// Turns the first `count` into [short](Naming::is_short) names, where they lie.
    #[inline]
    pub fn add_prefixes(&mut self, count: usize, naming: Naming) {
        for (text, digits) in self.text[..count].iter_mut().zip(&mut self.digits) {
            *digits = (*digits).max(naming.least_digits as u8);
            let start = MOST_DIGITS - usize::from(*digits);
            text.as_flattened_mut()[start..][..PREFIX.len()].copy_from_slice(PREFIX);
        }
    }

    /// One of those names.
    #[inline(always)]
    pub fn name(&self, nth: usize) -> &[u8] {
        &self.text[nth].as_flattened()[MOST_DIGITS - usize::from(self.digits[nth])..]
    }
}

#[inline]
fn digit_count(number: u64) -> usize {
    match number / 10u64.pow(16) {
        0 => (number | 1).ilog10() as usize + 1,
        // All but one hash in a thousand.
        top => 17 + usize::from(top >= 10) + usize::from(top >= 100) + usize::from(top >= 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashed_names_are_those_of_the_java_class() {
        let naming = Naming { hashed: true, least_digits: 1 };
        let mut key = Key::new(naming);
        for (index, name) in [
            (0, "user6284781860667377211"),
            (1, "user8517097267634966620"),
            (999, "user2071219101098386137"),
        ] {
            key.set_one(naming.number(index));
            assert_eq!(key.bytes(), name.as_bytes());
        }
    }

    #[test]
    fn the_shortened_hash_equals_the_plain_one_at_every_size() {
        for number in (0..64).map(|shift| 0xfedc_ba98_7654_3211u64 >> shift) {
            let step = |hash: i64, byte| (hash ^ i64::from(byte)).wrapping_mul(1_099_511_628_211);
            let plain = number.to_le_bytes().into_iter().fold(-3_750_763_034_362_895_579, step);
            assert_eq!(fnv(number), plain.unsigned_abs());
        }
    }

    #[test]
    fn a_reused_buffer_gives_every_length_and_padding() {
        let mut rng = fastrand::Rng::with_seed(1);
        for least_digits in (0..30).chain([4092]) {
            let mut key = Key::new(Naming { hashed: false, least_digits });
            let edges = (0..20).flat_map(|power| [10u64.pow(power) - 1, 10u64.pow(power)]);
            let random = (0..2000).map(|_| rng.u64(..) >> rng.u32(..64));
            for number in edges.chain([u64::MAX]).chain(random) {
                key.set_one(number);
                assert_eq!(key.bytes(), format!("user{number:0least_digits$}").as_bytes());
            }
        }
    }
}
