//! A batch on its way through the region, in steps between which anything may happen.
//!
//! The one order that is kept is the one that `Lane` promises: a WRITE is complete before any
//! later verb of its batch begins, and where the region flushes, so is a CAS before a READ.

use std::{mem::take, ops::Range, rc::Rc};

use fabric::{Batch, OutOfRange, Verb, hooks::reached};
use layouts::Address;

use crate::{
    card::{Path, QueuePair, TcpBatch},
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
    path: Path,
    /// On `tcp`, from its first step to its last, if it has a CAS.
    tcp: Option<TcpBatch>,
    /// Whether it waits for the node to have an agent again.
    is_waiting: bool,
    /// Whether the card has loaded the word of the next step's CAS, and has yet to store.
    is_loaded: bool,
    /// Whether that CAS was in flight on a loop that has been destroyed.
    is_in_doubt: bool,
    is_broken: bool,
    /// The CASes that have run, and the READs that those vouch for after a suspension.
    vouched: Vec<usize>,
}

impl Flight {
    /// Takes a copy of a batch, of which nothing is yet due to run.
    pub fn load(&mut self, batch: &mut Batch, path: Path, map: Option<u64>) {
        (self.path, self.map) = (path, map);
        self.vouched.clear();
        let (verbs, buffer) = batch.parts();
        let used = verbs.iter().map(|verb| verb.target().1.range().end).max().unwrap_or(0);
        verbs.clone_into(&mut self.verbs);
        buffer[..used].clone_into(&mut self.buffer);
    }

    /// Copies the results back.
    pub fn unload(&self, batch: &mut Batch) {
        batch.parts().1[..self.buffer.len()].copy_from_slice(&self.buffer);
    }

    /// Ends it at a suspension. Says whether the outcome of every CAS is known.
    pub fn refuse(&mut self) -> bool {
        self.steps.clear();
        // A queue pair that was destroyed between the halves of a CAS may have dropped the second.
        self.is_in_doubt |=
            self.is_loaded && self.card_pair().is_some_and(|it| it.is_destroyed.get());
        (self.is_loaded, self.is_waiting, self.tcp) = (false, false, None);
        for (_, verb) in self.verbs.iter().enumerate().filter(|it| !self.vouched.contains(&it.0)) {
            let data = &mut self.buffer[verb.target().1.range()];
            match verb {
                Verb::Cas { expected, .. } => data.copy_from_slice(&(!expected).to_le_bytes()),
                Verb::Mark { .. } => {}
                _ => data.fill(0xa5),
            }
        }
        !take(&mut self.is_in_doubt)
    }

    /// A card finishes the READs before a CAS that it has carried out, and a suspension waits for that.
    /// A record does not change, so reading it now gives the same bytes.
    fn vouch(&mut self, swap: usize, expected: u64, world: &World) -> Result<(), OutOfRange> {
        self.vouched.push(swap);
        for (index, verb) in self.verbs[..swap].iter().enumerate() {
            if let Verb::Read { address, span } = *verb
                && address == Address::in_word(expected)
            {
                if self.steps.iter().any(|it| usize::from(it.verb) == index) {
                    world.region.read(address, &mut self.buffer[span.range()])?;
                }
                self.vouched.push(index);
            }
        }
        Ok(())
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
                    Verb::Write { .. } | Verb::Mark { .. } => barrier = rank.max(barrier),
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

    /// Whether the card's failure has ended it, with an outcome that nobody knows.
    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// Loses some of the last steps, perhaps from the middle of a WRITE.
    pub fn cut(&mut self, world: &World) {
        let most = self.steps.len() - usize::from(self.is_loaded);
        self.steps.drain(..world.rng().usize(..=most));
    }

    /// How long to pause before the next step, if at all.
    pub fn pause(&self, world: &World) -> Option<Time> {
        let faults = &world.plan.faults;
        let stall = match self.verbs[usize::from(self.steps.last()?.verb)] {
            _ if self.is_waiting => return Some(world.plan.lease / 64),
            _ if self.is_loaded => {
                return world.plan.card.map(|it| world.delay(it.swap, faults.stall_before_cas));
            }
            Verb::Cas { .. } => faults.stall_before_cas,
            _ if world.rng().u32(..self.pause_one_in) == 0 => faults.stall_within_batch,
            _ => return None,
        };
        Some(world.delay(MICROSECOND, stall))
    }

    /// Takes the next step, if its path lets it.
    pub fn step(&mut self, client: u64, world: &World) {
        if self.has_landed() || !self.is_path_open(world) {
            return;
        }
        self.map.inspect(|&it| world.note_verb_under(it));
        if let Err(error) = self.carry_out(client, world) {
            world.fail(format_args!("client {client} posted a bad verb: {error}"));
        }
        self.tcp.take_if(|_| self.steps.is_empty());
    }

    fn break_off(&mut self) {
        self.steps.clear();
        (self.is_broken, self.is_loaded) = (true, false);
    }

    /// Ends a batch whose queue pair is gone, and gets an agent for a `tcp` batch that needs one.
    fn is_path_open(&mut self, world: &World) -> bool {
        let is_swap = |verb: &Verb| matches!(verb, Verb::Cas { .. });
        match &self.path {
            Path::Rdma(queue_pair) if queue_pair.is_destroyed.get() => {
                self.break_off();
                false
            }
            Path::Tcp if self.verbs.iter().any(is_swap) => {
                let loopback = self.tcp.as_ref().and_then(|it| it.loopback.as_ref());
                if loopback.is_some_and(|it| it.is_destroyed.get())
                    && self
                        .steps
                        .last()
                        .is_some_and(|it| is_swap(&self.verbs[usize::from(it.verb)]))
                {
                    // The node cannot tell a CAS that the card has loaded from one that was only posted.
                    self.is_in_doubt |= take(&mut self.is_loaded) || world.rng().bool();
                    self.tcp = None;
                }
                self.tcp = self.tcp.take().or_else(|| world.card.begin_batch());
                self.is_waiting = self.tcp.is_none();
                if self.is_waiting {
                    reached("a tcp batch waited for the next agent");
                }
                !self.is_waiting
            }
            _ => true,
        }
    }

    fn carry_out(&mut self, client: u64, world: &World) -> Result<(), OutOfRange> {
        let Some(step @ Step { verb, offset, bytes, .. }) = self.steps.pop() else { return Ok(()) };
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
        let range = span.range().start + usize::from(offset)..;
        let data = &mut self.buffer[range.clone()][..bytes.into()];
        match verb {
            Verb::Read { .. } => world.region.read(address, data)?,
            Verb::Write { .. } => world.region.write(address, data)?,
            Verb::Mark { byte, .. } => world.region.write(address + 7, &[byte])?,
            Verb::Cas { .. } if take(&mut self.is_loaded) => world.card.store_at(address, world),
            Verb::Cas { expected, new, .. } => {
                let found = self.begin_swap((address, expected, new), client, world)?;
                self.buffer[range.clone()][..8].copy_from_slice(&found.to_le_bytes());
                self.vouch(step.verb.into(), expected, world)?;
                self.steps.extend(self.is_loaded.then_some(step));
                if take(&mut self.is_in_doubt) {
                    self.judge_retry(address, found == expected, world);
                }
            }
        }
        let first =
            u64::from_le_bytes(*self.buffer[range].first_chunk().expect("a step has a word"));
        world.trace(format_args!("{client}: {verb:x?} +{offset} {first:#x}"));
        Ok(())
    }

    /// The queue pair on which the card does its CASes, unless the CPU does them.
    fn card_pair(&self) -> Option<Rc<QueuePair>> {
        match &self.path {
            Path::Rdma(queue_pair) => Some(queue_pair.clone()),
            _ => self.tcp.as_ref().and_then(|it| it.loopback.clone()),
        }
    }

    /// All of a CAS on the CPU, and its load on the card. Returns the word that it found.
    fn begin_swap(
        &mut self,
        swap @ (address, expected, new): (Address, u64, u64),
        client: u64,
        world: &World,
    ) -> Result<u64, OutOfRange> {
        let queue_pair = self.card_pair();
        self.is_loaded = queue_pair.is_some();
        match queue_pair {
            Some(queue_pair) => world.card.load(swap, client, queue_pair, world),
            None => {
                world.card.note_cpu_swap(world);
                world.region.cas(address, expected, new)
            }
        }
    }

    /// A CAS that is tried again and finds another word may have made that change itself, the first time.
    fn judge_retry(&mut self, address: Address, has_swapped: bool, world: &World) {
        if has_swapped {
            reached("a swap in doubt was done by the next agent");
        } else {
            reached("a swap in doubt broke its lane");
            if self.is_loaded {
                world.card.store_at(address, world);
            }
            self.break_off();
        }
    }
}
