//! The region's memory, and the verbs as a CPU carries them out.
//!
//! Peers change this memory at any time, so it is reached only by atomics and by [`copy`].

mod copy;
#[cfg(target_os = "linux")]
mod file;
#[cfg(target_os = "linux")]
mod headroom;
mod heap;
#[cfg(target_os = "linux")]
mod linux;
mod write_back;

use std::{
    io,
    path::Path,
    sync::atomic::{AtomicU8, AtomicU64, Ordering, fence},
};

use layouts::Address;
use memmap2::{MmapOptions, MmapRaw};

#[cfg(target_os = "linux")]
pub use self::file::{Medium, RegionFile};
pub use self::heap::{prefer_huge_pages, release_heap, trim_heap};
use crate::Verb;

/// A range that a verb cannot act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{bytes} bytes at {address} are outside the region, read-only, or not on whole words")]
pub struct OutOfRange {
    /// Its first byte.
    pub address: Address,
    /// Its size.
    pub bytes: u64,
}

/// The memory of a store. It starts as zeros.
#[derive(Debug)]
pub struct Region {
    /// A multiple of the page size, with `bytes` after it inside `_mapping`.
    base: *mut u8,
    bytes: u64,
    huge_pages: bool,
    flushes: bool,
    is_writable: bool,
    #[cfg(target_os = "linux")]
    file: Option<crate::fork::CloseOnFork<std::fs::File>>,
    _mapping: MmapRaw,
}

// SAFETY: the mapping is owned, and belongs to no thread.
unsafe impl Send for Region {}
// SAFETY: every access to the memory is atomic word by word.
unsafe impl Sync for Region {}

impl Region {
    /// The most that one call to `prefetch` asks for. The CPU follows a longer run by itself.
    const PREFETCH_BYTES: u32 = 512;
    /// Writes append to a log, and a compare-and-swap waits for those before it. So each fetches
    /// the lines this far on, a page that the CPU would not cross by itself.
    const WRITE_AHEAD: u64 = 4096;

    /// Memory for a node. On Linux it can be shared with clients, is on huge pages where possible,
    /// and is all taken now, so that no later access can fail.
    pub fn create(bytes: u64) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        return linux::create(bytes);
        #[cfg(not(target_os = "linux"))]
        Self::private(bytes)
    }

    /// Fails if a node would find too little room for a region, in memory or in this file. Says
    /// whether the region would be on huge pages.
    pub(crate) fn check_room(_bytes: u64, _file: Option<&Path>) -> io::Result<bool> {
        #[cfg(target_os = "linux")]
        return match _file.map(|path| Medium::with_room_at(path, _bytes)).transpose()? {
            None if linux::fits_reserved_pages(_bytes) => headroom::check(_bytes, 0).map(|()| true),
            None => headroom::check(_bytes, _bytes).and_then(|()| linux::can_gather_huge_pages()),
            Some(Medium::Memory) => linux::can_gather_huge_pages(),
            Some(medium) => Ok(medium != Medium::Disk),
        };
        #[cfg(not(target_os = "linux"))]
        Ok(false)
    }

    /// Memory for this process alone, which costs nothing until it is touched.
    pub fn private(bytes: u64) -> io::Result<Self> {
        let mapping = reserve(bytes)?;
        Ok(Self {
            base: mapping.as_mut_ptr(),
            bytes,
            huge_pages: false,
            flushes: false,
            is_writable: true,
            #[cfg(target_os = "linux")]
            file: None,
            _mapping: mapping,
        })
    }

    /// Whether this CPU can make a region [flush](Self::flushing).
    pub const CAN_FLUSH: bool = write_back::IS_POSSIBLE;

    /// Says whether its lanes must flush, as [`Lane`](crate::Lane) describes.
    pub fn flushing(self, flushes: bool) -> Self {
        Self { flushes, ..self }
    }

    /// Whether they must.
    #[inline(always)]
    pub fn flushes(&self) -> bool {
        self.flushes
    }

    /// Writes the parts of these ranges that it has back from the CPUs' caches, and waits for that.
    #[cold]
    pub fn write_back(&self, ranges: impl IntoIterator<Item = (Address, u64)>) {
        write_back::wait();
        for (address, bytes) in ranges.into_iter().filter(|it| self.holds(it.0, it.1)) {
            // SAFETY: the range is mapped.
            unsafe { write_back::start(self.base.add(address.0 as usize), bytes as usize) };
        }
        write_back::wait();
    }

    /// If it flushes, makes all that these verbs have changed or seen durable.
    #[inline(always)]
    pub(crate) fn flush(&self, verbs: &[Verb]) {
        if self.flushes {
            self.write_back(
                verbs.iter().map(Verb::target).map(|(at, span)| (at, span.bytes.into())),
            );
        }
    }

    /// If not, a store into it would end the process.
    #[inline(always)]
    pub(crate) fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// Whether all of it is on huge pages.
    pub fn huge_pages(&self) -> bool {
        self.huge_pages
    }

    /// Its size.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Its first byte, for registering it with a card.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.base
    }

    /// Copies any range out. Each aligned word in it is read whole.
    pub fn read(&self, address: Address, out: &mut [u8]) -> Result<(), OutOfRange> {
        self.in_pieces(address, out.len(), |address, skip, part| {
            let out = &mut out[part];
            if out.len() >= 8 {
                return self.load(address, out);
            }
            let word = self.word_around(address).load(Ordering::Relaxed);
            out.copy_from_slice(&word.to_le_bytes()[skip..][..out.len()]);
            Ok(())
        })?;
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Like [`Self::read`], for a buffer that will not be read soon. `watch` is shown the very bytes that it gets.
    #[cfg(target_os = "linux")]
    pub(crate) fn read_past_cache(
        &self,
        address: Address,
        out: &mut [u8],
        mut watch: impl FnMut(&[u8]),
    ) -> Result<(), OutOfRange> {
        copy::fill_past_cache(out, |at, part| {
            self.read(address + at as u32, part).map(|()| watch(part))
        })
    }

    /// Copies into any range. Each aligned word in it is written whole.
    pub fn write(&self, address: Address, data: &[u8]) -> Result<(), OutOfRange> {
        self.check_writable(address, data.len())?;
        self.in_pieces(address, data.len(), |address, skip, part| {
            let data = &data[part];
            if data.len() >= 8 {
                let shared = self.locate(address, data.len())?;
                // SAFETY: as in `load`.
                unsafe { copy::stream(shared, data) };
                fence(Ordering::Release);
                return Ok(());
            }
            let patch = |word: u64| {
                let mut word = word.to_le_bytes();
                word[skip..][..data.len()].copy_from_slice(data);
                Some(u64::from_le_bytes(word))
            };
            _ = self.word_around(address).fetch_update(Ordering::SeqCst, Ordering::SeqCst, patch);
            Ok(())
        })
    }

    /// Sets an aligned word if it is as expected, and returns the word that was there.
    #[inline]
    pub fn cas(&self, address: Address, expected: u64, new: u64) -> Result<u64, OutOfRange> {
        self.check_writable(address, 8)?;
        let [word] = self.words(address)?;
        let (Ok(found) | Err(found)) =
            word.compare_exchange(expected, new, Ordering::SeqCst, Ordering::SeqCst);
        Ok(found)
    }

    /// No range of a read-only mapping can be changed: the store would end the process.
    #[inline(always)]
    fn check_writable(&self, address: Address, bytes: usize) -> Result<(), OutOfRange> {
        self.is_writable.then_some(()).ok_or(OutOfRange { address, bytes: bytes as u64 })
    }

    /// Sets one byte, if the region has it. Its cache line stays clean if it is set already.
    #[inline]
    pub fn touch(&self, address: Address, byte: u8) {
        if self.holds(address, 1) && self.is_writable {
            // SAFETY: the byte is mapped, and atomics allow others to change it.
            let shared = unsafe { AtomicU8::from_ptr(self.base.add(address.0 as usize)) };
            if shared.load(Ordering::Relaxed) != byte {
                shared.store(byte, Ordering::Relaxed);
            }
        }
    }

    /// Finds the first verb that could not be carried out.
    #[inline]
    pub(crate) fn check(&self, verbs: &[Verb]) -> Result<(), OutOfRange> {
        verbs
            .iter()
            .map(Verb::target)
            .try_for_each(|(address, span)| self.locate(address, span.bytes as usize).map(drop))
    }

    /// Carries out verbs up to the first that is out of range. What they read is read before
    /// anything that this thread does next.
    #[inline(always)]
    pub(crate) fn carry_out(&self, verbs: &[Verb], buffer: &mut [u8]) -> Result<(), OutOfRange> {
        for verb in verbs {
            match *verb {
                Verb::Read { address, span } => self.load(address, &mut buffer[span.range()])?,
                Verb::Write { address, span } => self.store(address, &buffer[span.range()])?,
                Verb::Mark { address, byte } => {
                    let last = self.locate(address, 8)?.wrapping_add(7);
                    // SAFETY: the byte is mapped, and atomics allow others to change it.
                    unsafe { AtomicU8::from_ptr(last) }.store(byte, Ordering::Release);
                }
                Verb::Cas { address, span, expected, new } => {
                    let found = self.cas(address, expected, new)?;
                    buffer[span.range()][..8].copy_from_slice(&found.to_le_bytes());
                }
            }
        }
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Starts to fetch the first lines of a range, which need not be in the region.
    #[inline(always)]
    pub fn prefetch(&self, address: Address, bytes: u32) {
        let first = self.base.wrapping_add(address.0 as usize);
        let last = bytes.saturating_sub(1).min(Self::PREFETCH_BYTES - 1) as usize;
        // Most ranges need no more than these, and then there is no branch to mispredict.
        copy::prefetch(first);
        if last > 0 {
            copy::prefetch(first.wrapping_add(64.min(last)));
            copy::prefetch(first.wrapping_add(last));
        }
        if last > 128 {
            copy::prefetch(first.wrapping_add(128));
            if last > 192 {
                (192..last).step_by(64).for_each(|at| copy::prefetch(first.wrapping_add(at)));
            }
        }
    }

    #[inline]
    pub(crate) fn words<const N: usize>(
        &self,
        address: Address,
    ) -> Result<&[AtomicU64; N], OutOfRange> {
        let first = self.locate(address, N * 8)?;
        // SAFETY: the words are mapped and aligned, and atomics allow others to change them.
        Ok(unsafe { &*first.cast() })
    }

    /// The aligned word that holds a byte of the region, even if the region ends within it.
    fn word_around(&self, address: Address) -> &AtomicU64 {
        assert!(address.0 < self.bytes && address.0.is_multiple_of(8));
        // SAFETY: the word is aligned, and whole pages are mapped.
        unsafe { AtomicU64::from_ptr(self.base.add(address.0 as usize).cast()) }
    }

    /// Copies whole aligned words out, in no order with any other load.
    #[inline(always)]
    pub fn load(&self, address: Address, out: &mut [u8]) -> Result<(), OutOfRange> {
        let shared = self.locate(address, out.len())?;
        // SAFETY: the range is mapped and aligned, and no slice points into the region.
        unsafe { copy::load(shared, out) };
        Ok(())
    }

    #[inline(always)]
    fn store(&self, address: Address, data: &[u8]) -> Result<(), OutOfRange> {
        let shared = self.locate(address, data.len())?;
        self.prefetch(Address(address.0 + Self::WRITE_AHEAD), data.len() as u32);
        // SAFETY: as in `load`.
        unsafe { copy::store(shared, data) };
        fence(Ordering::Release);
        Ok(())
    }

    #[inline(always)]
    fn locate(&self, address: Address, bytes: usize) -> Result<*mut u8, OutOfRange> {
        let bytes = bytes as u64;
        if self.holds(address, bytes) && (address.0 | bytes).is_multiple_of(8) {
            return Ok(self.base.wrapping_add(address.0 as usize));
        }
        Err(OutOfRange { address, bytes })
    }

    #[inline(always)]
    pub(crate) fn holds(&self, address: Address, bytes: u64) -> bool {
        address.0.checked_add(bytes).is_some_and(|end| end <= self.bytes)
    }

    /// Cuts a range into part of a word, whole words, and part of a word. `piece` gets the address
    /// of each one's first word, the bytes to skip in that, and its place in the range.
    fn in_pieces(
        &self,
        address: Address,
        bytes: usize,
        mut piece: impl FnMut(Address, usize, std::ops::Range<usize>) -> Result<(), OutOfRange>,
    ) -> Result<(), OutOfRange> {
        if !self.holds(address, bytes as u64) {
            return Err(OutOfRange { address, bytes: bytes as u64 });
        }
        let head = (address.0.wrapping_neg() as usize % 8).min(bytes);
        let tail = bytes - (bytes - head) % 8;
        for part in [0..head, head..tail, tail..bytes].into_iter().filter(|part| !part.is_empty()) {
            let first = address.0 + part.start as u64;
            piece(Address(first & !7), first as usize % 8, part)?;
        }
        Ok(())
    }
}

/// Address space that reads as zeros.
fn reserve(bytes: u64) -> io::Result<MmapRaw> {
    let bytes = usize::try_from(bytes).map_err(|_| io::ErrorKind::OutOfMemory)?;
    Ok(MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?.into())
}

/// Starts to fetch the cache line at which a value begins.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    copy::prefetch(std::ptr::from_ref(value).cast());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Batch;

    #[test]
    fn any_range_of_bytes_is_read_and_written_exactly() {
        let (region, mut model) = (Region::private(61).unwrap(), [0; 61]);
        let mut rng = fastrand::Rng::with_seed(1);
        for start in 0..=61 {
            for end in start..=61 {
                rng.fill(&mut model[start..end]);
                region.write(Address(start as u64), &model[start..end]).unwrap();
                let (mut part, mut all) = (vec![0; end - start], [0; 61]);
                region.read(Address(start as u64), &mut part).unwrap();
                region.read(Address(0), &mut all).unwrap();
                assert_eq!((&part[..], all), (&model[start..end], model));
            }
        }
    }

    #[test]
    fn a_range_past_the_end_changes_nothing() {
        let (region, mut batch) = (Region::private(64).unwrap(), Batch::default());
        assert!(region.write(Address(3), &[1; 62]).is_err());
        assert!(region.read(Address(u64::MAX), &mut [0; 2]).is_err());
        batch.cas(Address(8), 0, 1);
        batch.read(Address(56), 16);
        assert_eq!(
            region.check(batch.verbs()),
            Err(OutOfRange { address: Address(56), bytes: 16 })
        );
        assert_eq!(region.cas(Address(8), 0, 2), Ok(0));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_region_is_committed_and_sealed_and_one_beyond_the_hosts_memory_is_refused() {
        use std::os::unix::fs::MetadataExt;
        let region = Region::create((5 << 20) + 8).unwrap();
        let file = region.file().unwrap();
        assert!(file.metadata().unwrap().blocks() * 512 >= region.bytes());
        assert!(file.set_len(0).is_err());
        assert!(Region::map(file, 7 << 20).is_err() && Region::map(file, u64::MAX).is_err());
        let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file));
        let read_only = Region::map(&std::fs::File::open(path).unwrap(), 8).unwrap();
        assert!(
            read_only.write(Address(0), &[1]).is_err() && read_only.cas(Address(0), 0, 1).is_err()
        );
        let error = Region::create(Address::LIMIT).unwrap_err();
        assert!(error.to_string().contains("choose a smaller size"), "{error}");
    }
}
