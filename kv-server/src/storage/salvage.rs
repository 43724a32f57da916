//! Makes a sound store of a region of which any part may be out of date, as after a power cut.
//!
//! It trusts nothing but checksums. It keeps each slot that names a sound record, and makes the
//! segment table anew from those. It may be cut short and run again.

use std::collections::{BTreeMap, HashSet};

use fabric::Region;
use layouts::{
    Address, BlockSet, Epoch, Geometry, Moment, Run, SegmentId, Stamp,
    control::Contents,
    index::{DirectoryWord, KeyHash, Leaf, Slot, TrieNode, page},
    record::{Header, Manifest, Mark, Record, Stored, Summing},
    region::{Entry, Owner, Use},
};

/// Bytes on the disk may be of later generations than the table knows, but not by this many.
const GENERATION_LEAP: u64 = 1 << 32;

/// What an audit found after a host had stopped uncleanly.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Audit {
    /// Keys that are still there. Those written shortly before may have an earlier value.
    pub kept_keys: u64,
    /// Slots whose records were not saved. Their keys are now absent.
    pub lost_keys: u64,
    /// Pages of the index that were not saved, with up to a thousand keys each.
    pub lost_pages: u64,
}

struct Salvage<'a> {
    region: &'a Region,
    geometry: Geometry,
    now: Moment,
    /// Until the end, `dead` counts the live bytes.
    table: Vec<Entry>,
    /// The blocks that sound values have.
    blocks: BTreeMap<SegmentId, BlockSet>,
    audit: Audit,
}

/// A slot whose record is sound.
struct Found {
    position: usize,
    word: Slot,
    hash: KeyHash,
    header: Header,
    whole: Vec<SegmentId>,
    runs: Vec<Run>,
}

pub fn salvage(region: &Region, geometry: Geometry, now: Moment) -> Result<Audit, &'static str> {
    let mut this = Salvage {
        region,
        geometry,
        now,
        table: Vec::new(),
        blocks: BTreeMap::new(),
        audit: Audit::default(),
    };
    for id in (0..geometry.segments()).map(SegmentId) {
        let bytes = this.read(geometry.entry_address(id), Entry::BYTES as u32);
        this.table
            .push(Entry::free(bytes.first_chunk().and_then(Entry::generation).unwrap_or_default()));
    }
    let (leaves, lost) = this.walk_directory();
    leaves.into_iter().for_each(|leaf| this.sift(leaf));

    let latest = this.table.iter().map(|it| it.generation.0).max().unwrap_or(0);
    for entry in this.table.iter_mut().filter(|it| it.usage == Use::Free) {
        entry.generation = Epoch(latest + GENERATION_LEAP);
    }
    this.replace_pages(&lost)?;
    this.write_table();
    Ok(this.audit)
}

impl Salvage<'_> {
    fn read(&self, address: Address, bytes: u32) -> Vec<u8> {
        let mut out = vec![0; bytes as usize];
        self.region.read(address, &mut out).expect("the range was checked");
        out
    }

    fn write(&self, address: Address, bytes: &[u8]) {
        // What is written again would have to be saved again.
        if self.read(address, bytes.len() as u32) != bytes {
            self.region.write(address, bytes).expect("it was just read");
        }
    }

    fn stamp(&self, address: Address) -> Stamp {
        let segment = self.geometry.segment_of(address).expect("the range was checked");
        self.geometry.stamp(address, self.table[segment.index()].generation)
    }

    /// Counts a range as live, unless its segment is used for something else.
    fn claim(&mut self, address: Address, bytes: u32, contents: Contents) -> Option<&mut Entry> {
        let segment = self.geometry.segment_holding(address, bytes)?;
        let end = (address.0 - self.geometry.segment_start(segment).0) as u32 + bytes;
        let entry = &mut self.table[segment.index()];
        (entry.usage == Use::Free || (entry.usage, entry.contents) == (Use::Sealed, contents)).then(
            || {
                (entry.usage, entry.contents, entry.used) =
                    (Use::Sealed, contents, entry.used.max(end));
                entry.dead = entry.dead.saturating_add(bytes);
                entry
            },
        )
    }

    /// Returns the leaves whose pages are there, and the nodes of those whose are not.
    fn walk_directory(&mut self) -> (Vec<Leaf>, Vec<TrieNode>) {
        let geometry = self.geometry;
        let (mut leaves, mut lost, mut visited) = (Vec::new(), Vec::new(), HashSet::new());
        let mut unvisited = vec![(TrieNode::ROOT, DirectoryWord::Inherited)];
        while let Some((node, parent)) = unvisited.pop() {
            visited.insert(geometry.node_address(node));
            let word = self.read(geometry.node_address(node), 8).try_into().expect("it is a word");
            let word = DirectoryWord::from_word(u64::from_le_bytes(word));
            if matches!(word, DirectoryWord::Split(_)) && node.depth() < geometry.shape().depth_cap
            {
                unvisited.extend(node.children().map(|child| (child, word)));
                continue;
            }
            let page = word.page(node, parent, &geometry).filter(|&at| {
                page::node(&self.read(at, page::HEADER_BYTES), self.stamp(at), &geometry)
                    == Some(node)
                    && self.claim(at, geometry.page_bytes(), Contents::MovedPages).is_some()
            });
            match page {
                Some(page) => leaves.push(Leaf { node, page }),
                None => lost.push(node),
            }
        }
        // A split that was not saved may have left words below it that were.
        for address in geometry.directory_words() {
            if !visited.contains(&address) {
                self.write(address, &[0; 8]);
            }
        }
        (leaves, lost)
    }

    /// Writes a page again with only its sound slots, one for each key.
    fn sift(&mut self, leaf: Leaf) {
        let (geometry, mut by_key) = (self.geometry, BTreeMap::<_, Found>::new());
        let mut bytes = self.read(leaf.page, geometry.page_bytes());
        for (position, word) in
            page::slots(&bytes, &geometry).enumerate().filter(|it| it.1.is_live())
        {
            let Some((key, found)) = self.check(leaf, position, word.thawed()) else {
                self.audit.lost_keys += 1;
                continue;
            };
            // Only a tie-break: either value was once written, and a cluster's versions have no order.
            let age = |it: &Found| u64::from(it.header.version());
            if by_key.get(&key).is_none_or(|other| age(other) < age(&found)) {
                by_key.insert(key, found);
            }
        }
        let (count, mut slots) = (by_key.len(), Vec::new());
        for found in by_key.into_values() {
            slots.extend(self.keep(&found).map(|()| (found.position, found.word)));
        }
        self.audit.kept_keys += slots.len() as u64;
        self.audit.lost_keys += (count - slots.len()) as u64;
        slots.sort_unstable_by_key(|it| it.0);
        page::encode(&mut bytes, leaf.node, self.stamp(leaf.page), slots.into_iter(), &geometry);
        self.write(leaf.page, &bytes);
    }

    fn check(&self, leaf: Leaf, position: usize, word: Slot) -> Option<(Vec<u8>, Found)> {
        let geometry = &self.geometry;
        geometry.segment_holding(word.address(), word.class().bytes())?;
        let bytes = self.read(word.address(), word.class().bytes());
        let Record { header, key, body } = Record::parse(&bytes, self.stamp(word.address()))?;
        let hash = KeyHash::of(key, geometry);
        (page::could_own(hash, leaf.node, page::bucket_of(position, geometry), word, geometry)
            && header.class() == Some(word.class())
            && header.is_large() == word.is_large()
            && header.is_possible(geometry))
        .then_some(())?;
        if header.size().is_some() {
            let Stored { spread, sums, .. } =
                Stored::parse(&header, body, word.address(), geometry)?;
            let (mut summing, mut found) = (Summing::default(), Vec::new());
            for (address, bytes) in spread.extents(0..spread.bytes()) {
                summing.add(&self.read(address, bytes), &spread, &mut found);
            }
            (found == sums).then_some(())?;
        }
        let manifest = header.size().and_then(|it| Manifest::parse(body, key.len(), it, geometry));
        let whole = manifest.map(|it| it.segments).unwrap_or_default();
        let runs = header.head(body, geometry).map(|it| it.runs).unwrap_or_default();
        Some((key.to_vec(), Found { position, word, hash, header, whole, runs }))
    }

    /// Whether a value can have a run, beside the record that is in the segment `own`.
    fn is_unclaimed(&self, run: Run, own: Option<SegmentId>) -> bool {
        let (id, set) = self.geometry.locate(run);
        let is_free = self.table[id.index()].usage == Use::Free && Some(id) != own;
        self.blocks.get(&id).map_or(is_free, |&it| (it & set).is_empty())
    }

    /// The owner table may not have been saved with the blocks.
    fn claim_run(&mut self, run: Run, hash: KeyHash) {
        let ((id, set), (owners, _)) = (self.geometry.locate(run), self.geometry.owners_of(run));
        let claimed = self.blocks.entry(id).or_default();
        (*claimed, self.table[id.index()].usage) =
            (*claimed | set, Use::Blocks { is_settled: true });
        self.write(owners, &hash.0.to_le_bytes().repeat(run.count as usize));
    }

    /// Claims a record's room, unless something else has.
    fn keep(
        &mut self,
        &Found { word, hash, header, ref whole, ref runs, .. }: &Found,
    ) -> Option<()> {
        let (own, now) = (self.geometry.segment_of(word.address()), self.now);
        whole
            .iter()
            .all(|&it| self.table[it.index()].usage == Use::Free && Some(it) != own)
            .then_some(())?;
        runs.iter().all(|&it| self.is_unclaimed(it, own)).then_some(())?;
        let entry = self.claim(word.address(), word.class().bytes(), Contents::MovedRecords)?;
        if header.expiry() != Moment::NEVER {
            entry.expiries.add(header.expiry(), word.class().bytes(), now);
        }
        runs.iter().for_each(|&it| self.claim_run(it, hash));
        for id in whole {
            let (entry, size) = (&mut self.table[id.index()], self.geometry.segment_bytes());
            entry.usage = Use::Whole(Owner { version: header.owner(), hash, is_settled: true });
            (entry.used, entry.dead) = (size, size);
        }
        // A mark may have been saved without its swap, and a cleaner would drop an unnamed record.
        if self.geometry.has_marks() {
            let mut first = self.read(word.address(), 8);
            first[7] = Mark::Unmarked.byte(self.stamp(word.address()));
            self.write(word.address(), &first);
        }
        Some(())
    }

    fn replace_pages(&mut self, lost: &[TrieNode]) -> Result<(), &'static str> {
        let (geometry, size) = (self.geometry, self.geometry.page_bytes());
        let mut bytes = vec![0; size as usize];
        for nodes in lost.chunks((geometry.segment_bytes() / size) as usize) {
            let free = self.table.iter().position(|it| it.usage == Use::Free);
            let start = geometry
                .segment_start(SegmentId(free.ok_or("no segment is free for its index")? as u32));
            for (page, &node) in (0..).map(|number| start + number * size).zip(nodes) {
                self.claim(page, size, Contents::MovedPages);
                page::encode(&mut bytes, node, self.stamp(page), std::iter::empty(), &geometry);
                self.write(page, &bytes);
                self.write(
                    geometry.node_address(node),
                    &DirectoryWord::Page(page).to_word().to_le_bytes(),
                );
            }
        }
        self.audit.lost_pages = lost.len() as u64;
        Ok(())
    }

    fn write_table(&mut self) {
        for (id, mut entry) in (0..).map(SegmentId).zip(std::mem::take(&mut self.table)) {
            if entry.usage == Use::Sealed {
                // It will be appended to, and what is there could pass for records.
                let tail = vec![0; (self.geometry.segment_bytes() - entry.used) as usize];
                self.write(self.geometry.segment_start(id) + entry.used, &tail);
            }
            entry.dead = entry.used.saturating_sub(entry.dead);
            entry.write(self.geometry.entry_address(id), &mut |at, bytes| self.write(at, bytes));
        }
    }
}
