//! What a node reads straight from its index: whether it has keys, and how they are packed.

use fabric::Region;
use layouts::{
    Address, Geometry, Moment,
    index::{DirectoryWord, Slot, TrieNode, page},
    record::{self, Header},
    snapshot::{Bin, Packing},
};

use crate::node::table;

/// The live slots of every page. While clients write, some may be stale.
fn live_slots(region: &Region, geometry: Geometry) -> impl Iterator<Item = Slot> {
    let mut unvisited = vec![(TrieNode::ROOT, DirectoryWord::Inherited)];
    let mut bytes = vec![0; geometry.page_bytes() as usize];
    let visit_next = move || {
        let (node, parent) = unvisited.pop()?;
        let mut word = [0; 8];
        region.read(geometry.node_address(node), &mut word).expect("a region has its directory");
        let word = DirectoryWord::from_word(u64::from_le_bytes(word));
        if matches!(word, DirectoryWord::Split(_)) && node.depth() < geometry.shape().depth_cap {
            unvisited.extend(node.children().map(|child| (child, word)));
        }
        let Some(page) = word.page(node, parent, &geometry) else { return Some(Vec::new()) };
        region.read(page, &mut bytes).expect("a page lies in a segment");
        Some(page::slots(&bytes, &geometry).filter(|it| it.is_live()).collect())
    };
    std::iter::from_fn(visit_next).flatten()
}

/// Whether any key has yet to expire. A damaged record counts as such a key.
pub fn has_keys(region: &Region, geometry: Geometry, now: Moment) -> bool {
    let entries: Vec<_> = table::entries(region, geometry).collect();
    let expiry = |address: Address| {
        let entry = entries[geometry.segment_of(address)?.index()].as_ref().ok()?;
        let mut bytes = [0; record::HEADER_BYTES + record::OPTIONAL_BYTES];
        region.read(address, &mut bytes).ok()?;
        let stamp = geometry.stamp(address, entry.generation);
        Header::read(&bytes).filter(|it| it.is_sound(stamp)).map(|it| it.expiry())
    };
    live_slots(region, geometry).any(|slot| expiry(slot.address()).is_none_or(|it| it > now))
}

/// It is exact if no client changes the store meanwhile.
pub fn packing(region: &Region, geometry: Geometry) -> Packing {
    let mut bins = vec![Bin::new(); geometry.segments() as usize];
    for slot in live_slots(region, geometry) {
        if let Some(segment) = geometry.segment_of(slot.address()) {
            *bins[segment.index()].entry(slot.class().bytes()).or_default() += 1;
        }
    }
    bins.retain(|it| !it.is_empty());
    Packing { seed: geometry.shape().seed, region_bytes: geometry.shape().region_bytes, bins }
}
