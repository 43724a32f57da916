//! Copies between one range of the region and the caller's buffers, and hashes what goes by.
//!
//! Where the lane can reach those buffers, each step is hashed while the next is under way.
//! Elsewhere the bytes go through the batch.

use std::collections::VecDeque;

use fabric::Direct;
use layouts::{Address, record::Sum};

use crate::protocol::engine::{Pinned, SessionLane, Stop};

/// On a mapping, a step is hashed while it is still in the CPU's nearest caches.
const MAPPED_STEP_BYTES: usize = 16 << 10;
/// Elsewhere a step must be long beside a round trip, and short beside the whole.
const STEP_BYTES: std::ops::RangeInclusive<usize> = 128 << 10..=1 << 20;

/// A buffer that can be cut in two.
pub trait Buffer: Sized + AsRef<[u8]> {
    fn cut(self, at: usize) -> (Self, Self);
}

impl Buffer for &[u8] {
    fn cut(self, at: usize) -> (Self, Self) {
        self.split_at(at)
    }
}

impl Buffer for &mut [u8] {
    fn cut(self, at: usize) -> (Self, Self) {
        self.split_at_mut(at)
    }
}

/// Buffers that are used as one, from the front.
#[derive(Debug)]
pub struct Chain<B>(VecDeque<B>);

impl<B: Buffer> Chain<B> {
    /// The bytes of some buffers from `start` on.
    pub fn new(buffers: impl IntoIterator<Item = B>, start: usize) -> Self {
        let mut chain = Self(buffers.into_iter().filter(|it| !it.as_ref().is_empty()).collect());
        chain.take(start, &mut Vec::new());
        chain
    }

    /// Replaces the contents of `out` with the next `bytes`.
    fn take(&mut self, mut bytes: usize, out: &mut Vec<B>) {
        out.clear();
        while let Some(mut buffer) = (bytes > 0).then(|| self.0.pop_front()).flatten() {
            if buffer.as_ref().len() > bytes {
                let rest;
                (buffer, rest) = buffer.cut(bytes);
                self.0.push_front(rest);
            }
            bytes -= buffer.as_ref().len();
            out.push(buffer);
        }
    }
}

fn hash(buffers: &[impl Buffer], sum: &mut Sum) {
    buffers.iter().for_each(|buffer| sum.add(buffer.as_ref()));
}

/// Fills the next `bytes` of a chain.
pub async fn pull(
    section: &mut Pinned<impl SessionLane>,
    start: Address,
    bytes: u32,
    into: &mut Chain<&mut [u8]>,
    sum: &mut Sum,
) -> Result<(), Stop> {
    let (mut step, mut unhashed) = (Vec::new(), Vec::new());
    for (address, bytes) in steps(section, start, bytes)? {
        into.take(bytes, &mut step);
        read_into(section, address, &mut step, || hash(&unhashed, sum)).await?;
        std::mem::swap(&mut step, &mut unhashed);
    }
    hash(&unhashed, sum);
    Ok(())
}

/// Fills some buffers with one READ, with no copy between if the lane can reach them.
pub async fn read_into(
    section: &mut Pinned<impl SessionLane>,
    address: Address,
    buffers: &mut [&mut [u8]],
    mut meanwhile: impl FnMut(),
) -> Result<(), Stop> {
    if section.copy_directly(address, Direct::Read(buffers), &mut meanwhile)? {
        return Ok(());
    }
    meanwhile();
    let bytes: usize = buffers.iter().map(|it| it.len()).sum();
    section.batch.clear();
    let span = section.batch.read(address, bytes.next_multiple_of(8) as u32);
    section.slow_round_trip().await?;
    let mut data = section.batch.data(span);
    for buffer in buffers {
        buffer.copy_from_slice(&data[..buffer.len()]);
        data = &data[buffer.len()..];
    }
    Ok(())
}

/// Stores the next `bytes` of a chain, and may spoil the rest of their last word.
pub async fn push(
    section: &mut Pinned<impl SessionLane>,
    start: Address,
    bytes: u32,
    from: &mut Chain<&[u8]>,
    sum: &mut Sum,
) -> Result<(), Stop> {
    let mut step = Vec::new();
    for (address, bytes) in steps(section, start, bytes)? {
        from.take(bytes, &mut step);
        if !section.copy_directly(address, Direct::Write(&step), &mut || hash(&step, sum))? {
            section.batch.clear();
            let out = section.batch.write(address, bytes.next_multiple_of(8) as u32);
            let (data, padding) = out.split_at_mut(bytes);
            padding.fill(0);
            let mut filled = 0;
            for buffer in &step {
                data[filled..][..buffer.len()].copy_from_slice(buffer);
                filled += buffer.len();
            }
            sum.add(data);
            section.slow_round_trip().await?;
        }
    }
    Ok(())
}

fn steps<L: SessionLane>(
    section: &mut Pinned<L>,
    start: Address,
    bytes: u32,
) -> Result<impl Iterator<Item = (Address, usize)> + use<L>, Stop> {
    section.deadline.remaining().ok_or(Stop::TimedOut)?;
    let bytes = bytes as usize;
    let step = match section.is_mapped() {
        true => MAPPED_STEP_BYTES,
        false => (bytes / 4).next_power_of_two().clamp(*STEP_BYTES.start(), *STEP_BYTES.end()),
    };
    Ok((0..bytes).step_by(step).map(move |at| (start + at as u32, step.min(bytes - at))))
}
