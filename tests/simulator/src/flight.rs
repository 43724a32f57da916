//! A batch on its way through the region, in steps between which anything may happen.
//!
//! The one order that is kept is the one that `Lane` promises: a WRITE is complete before any
//! later verb of its batch begins, and where the region flushes, so is a CAS before a READ.

use std::ops::Range;

use fabric::{Batch, Verb};

use crate::{
    executor::{MICROSECOND, Time},
    world::World,
};

/// About how often others get to run in the middle of one batch.
const PAUSES: usize = 6;

#[derive(Clone, Copy, Debug)]
struct Step {
    rank: u32,
    verb: u16,
    /// Which of the verb's bytes.
    offset: u16,
    bytes: u16,
}

#[derive(Debug, Default)]
pub struct Flight {
    verbs: Vec<Verb>,
    buffer: Vec<u8>,
    /// The next is last.
    steps: Vec<Step>,
    pause_one_in: u32,
    /// The map of its call, in a cluster.
    map: Option<u64>,
}

impl Flight {
    /// Takes a copy of a batch, of which nothing is yet due to run.
    pub fn load(&mut self, batch: &mut Batch, map: Option<u64>) {
        self.map = map;
        let (verbs, buffer) = batch.parts();
        let used = verbs.last().map_or(0, |verb| verb.target().1.range().end);
        verbs.clone_into(&mut self.verbs);
        buffer[..used].clone_into(&mut self.buffer);
    }

    /// Copies the results back.
    pub fn unload(&self, batch: &mut Batch) {
        batch.parts().1[..self.buffer.len()].copy_from_slice(&self.buffer);
    }

    /// Chooses the steps by which some of the verbs run.
    pub fn launch(&mut self, verbs: Range<usize>, world: &World) {
        let scatters = world.strikes(world.plan.faults.scatter);
        let (mut rng, mut barrier, mut swaps) = (world.rng(), 0, 0);
        for index in verbs {
            let verb = self.verbs[index];
            let floor =
                if matches!(verb, Verb::Read { .. }) { swaps.max(barrier) } else { barrier };
            let (number, bytes) = (index as u16, verb.target().1.bytes as u16);
            if !scatters {
                self.steps.push(Step { rank: index as u32, verb: number, offset: 0, bytes });
                continue;
            }
            let is_repeated = matches!(verb, Verb::Read { .. }) && rng.u32(..8) == 0;
            let tail = if is_repeated { rng.u16(..bytes / 8) * 8 } else { bytes };
            for offset in (0..bytes).step_by(8).chain((tail..bytes).step_by(8)) {
                let rank = floor + rng.u32(1..1 << 16);
                self.steps.push(Step { rank, verb: number, offset, bytes: 8 });
                match verb {
                    Verb::Write { .. } => barrier = rank.max(barrier),
                    Verb::Cas { .. } if world.region.flushes() => swaps = rank.max(swaps),
                    _ => {}
                }
            }
        }
        self.steps.sort_by_key(|step| std::cmp::Reverse(step.rank));
        self.pause_one_in = (self.steps.len() / PAUSES) as u32 + 1;
    }

    pub fn has_landed(&self) -> bool {
        self.steps.is_empty()
    }

    /// Loses some of the last steps, perhaps from the middle of a WRITE.
    pub fn cut(&mut self, world: &World) {
        self.steps.drain(..world.rng().usize(..=self.steps.len()));
    }

    /// How long to pause before the next step, if at all.
    pub fn pause(&self, world: &World) -> Option<Time> {
        let faults = &world.plan.faults;
        let stall = match self.verbs[usize::from(self.steps.last()?.verb)] {
            Verb::Cas { .. } => faults.stall_before_cas,
            _ if world.rng().u32(..self.pause_one_in) == 0 => faults.stall_within_batch,
            _ => return None,
        };
        Some(world.delay(MICROSECOND, stall))
    }

    /// Takes the next step.
    pub fn step(&mut self, client: u64, world: &World) {
        let Some(Step { verb, offset, bytes, .. }) = self.steps.pop() else { return };
        self.map.inspect(|&it| world.note_verb_under(it));
        let (earlier, verb) = (&self.verbs[..verb.into()], self.verbs[usize::from(verb)]);
        let (address, span) = verb.target();
        let address = address + offset.into();
        if world.region.flushes() && matches!(verb, Verb::Read { .. }) {
            world.durable.flush(&world.region, address, bytes.into());
            for (address, span) in
                earlier.iter().filter(|it| !matches!(it, Verb::Read { .. })).map(Verb::target)
            {
                world.durable.flush(&world.region, address, span.bytes as usize);
            }
        }
        let data = &mut self.buffer[span.range()][offset.into()..][..bytes.into()];
        let result = match verb {
            Verb::Read { .. } => world.region.read(address, data),
            Verb::Write { .. } => world.region.write(address, data),
            Verb::Cas { expected, new, .. } => (world.region.cas(address, expected, new))
                .map(|found| data.copy_from_slice(&found.to_le_bytes())),
        };
        let first = u64::from_le_bytes(*data.first_chunk().expect("a step has a word"));
        world.trace(format_args!("{client}: {verb:x?} +{offset} {first:#x}"));
        if let Err(error) = result {
            world.fail(format_args!("client {client} posted a bad verb: {error}"));
        }
    }
}
