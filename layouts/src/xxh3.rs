//! XXH3 of 64 bits: the hash of keys, and the checksum of all that is stored.
//!
//! `xxhash-rust` hashes every key and short input. `twox-hash` takes the long inputs, where it
//! measures faster. Both give the same hash, so the choice changes no stored byte.

use std::{fmt, hash::Hasher};

use twox_hash::{
    XxHash3_64,
    xxhash3_64::{DEFAULT_SECRET_LENGTH, RawHasher, SecretBuffer},
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// The longest input for `xxhash-rust`. XXH3 changes its algorithm after 128 and after 240 bytes.
/// In a portable x86-64 build, the compiler turns the crate's middle algorithm into slow SSE2, which
/// adds 3 to 4% to a call's instructions. For the last algorithm, only `twox-hash` picks AVX2 at run
/// time. These are nanoseconds, on a CPU with AVX2:
///
/// | bytes         | 16  | 128 | 129 | 240 | 256 | 512 | 4,096 | 65,536 |
/// |---------------|-----|-----|-----|-----|-----|-----|-------|--------|
/// | `xxhash-rust` | 2.3 | 7.8 | 15  | 21  | 27  | 41  | 275   | 4,300  |
/// | `twox-hash`   | 2.6 | 8.4 | 11  | 18  | 29  | 37  | 166   | 2,780  |
const SHORT_BYTES: usize = 128;

/// The hash of a key or a name.
#[inline(always)]
pub fn hash_key(key: &[u8], seed: u64) -> u64 {
    xxh3_64_with_seed(key, seed)
}

/// The hash of bytes of any length.
#[inline(always)]
pub fn hash(bytes: &[u8]) -> u64 {
    if bytes.len() <= SHORT_BYTES { xxh3_64(bytes) } else { XxHash3_64::oneshot(bytes) }
}

/// Like [`hash`], under a seed.
pub fn hash_with_seed(bytes: &[u8], seed: u64) -> u64 {
    if bytes.len() <= SHORT_BYTES {
        xxh3_64_with_seed(bytes, seed)
    } else {
        XxHash3_64::oneshot_with_seed(seed, bytes)
    }
}

/// The [`hash`] of a large value, whose bytes come a stretch at a time.
#[derive(Clone)]
pub struct Sum(RawHasher<&'static [u8; DEFAULT_SECRET_LENGTH]>);

impl Default for Sum {
    fn default() -> Self {
        Self(RawHasher::new(SecretBuffer::default()))
    }
}

impl Sum {
    /// Takes the next stretch.
    pub fn add(&mut self, bytes: &[u8]) {
        self.0.write(bytes);
    }

    /// The hash of all so far.
    pub fn finish(&self) -> u64 {
        self.0.finish()
    }
}

impl fmt::Debug for Sum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sum({:#x})", self.finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lengths cover each of XXH3's algorithms, and every remainder of its 1 KiB block.
    #[test]
    fn both_crates_give_the_same_hash_at_every_length() {
        let (mut rng, mut source) = (fastrand::Rng::with_seed(1), vec![0; 1 << 17]);
        rng.fill(&mut source);
        for length in (0..2200).chain([4096, 65_537, 100_000]) {
            let bytes = &source[rng.usize(..64)..][..length];
            let mut sum = Sum::default();
            bytes.chunks(rng.usize(1..=length + 1)).for_each(|stretch| sum.add(stretch));
            let all = [hash(bytes), XxHash3_64::oneshot(bytes), sum.finish()];
            assert_eq!(all, [xxh3_64(bytes); 3], "{length} bytes");
            for seed in [0, rng.u64(..)] {
                let all = [hash_with_seed(bytes, seed), XxHash3_64::oneshot_with_seed(seed, bytes)];
                assert_eq!(all, [hash_key(bytes, seed); 2], "{length} bytes, seed {seed}");
            }
        }
    }
}
