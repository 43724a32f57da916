//! Reads the directory, down a hash's path or across its top.
//!
//! The words of one round are read in no order. That is enough: a split is final, so any page
//! that they yield was current at some moment of the round.

use std::ops::Range;

use fabric::Batch;
use layouts::{
    Address,
    index::{DirectoryWord, KeyHash, Leaf, TrieNode},
};

use crate::{
    Error,
    protocol::engine::{Pinned, SessionLane, Stop, Worker},
    state::Context,
};

/// How many levels one round reads.
const LEVELS: u8 = 8;
/// How many neighbours a wide search reads on each level. A cached directory that lacks one page
/// is likely to lack those beside it.
const WIDTH: u64 = 32;
/// The levels that a new session reads at once: 64 KiB, which is all for two million keys.
const TOP_DEPTH: u8 = 12;

/// A search for the page that serves a hash.
#[derive(Clone, Copy, Debug, Default)]
pub struct Path {
    /// Where to start: at the root, or at a node that is known to be split.
    depth: u8,
    is_wide: bool,
    first_verb: u16,
}

impl Path {
    /// A search that relies on the path having a node at this depth.
    pub const fn below(depth: u8) -> Self {
        Self { depth: depth.saturating_sub(1), is_wide: false, first_verb: 0 }
    }

    /// Likewise, and it also learns the pages near the one that it is for.
    pub const fn wide_below(depth: u8) -> Self {
        Self { is_wide: true, ..Self::below(depth) }
    }

    /// For each level of a round: the node on the path, and the numbers of those that are read with it.
    fn levels(
        self,
        hash: KeyHash,
        cx: &Context,
    ) -> impl Iterator<Item = (TrieNode, Range<u64>)> + use<> {
        let width = if self.is_wide { WIDTH } else { 1 };
        let deepest = cx.geometry.shape().depth_cap.min(self.depth + LEVELS - 1);
        (self.depth..=deepest).map(move |depth| {
            let (node, width) = (TrieNode::on_path(hash, depth), width.min(1 << depth));
            let first = node.number() / width * width;
            (node, first..first + width)
        })
    }

    pub fn post(&mut self, hash: KeyHash, batch: &mut Batch, cx: &Context) {
        self.first_verb = batch.verbs().len() as u16;
        for (node, Range { start, end }) in self.levels(hash, cx) {
            let first = Address(cx.geometry.node_address(node).0 - 8 * (node.number() - start));
            batch.read(first, 8 * (end - start) as u32);
        }
    }

    /// The leaf, or none if it lies deeper and another round is needed.
    pub fn absorb(
        &mut self,
        hash: KeyHash,
        batch: &Batch,
        cx: &mut Context,
    ) -> Result<Option<Leaf>, Error> {
        let verbs = &batch.verbs()[self.first_verb.into()..];
        let levels: Vec<_> =
            self.levels(hash, cx).zip(verbs.iter().map(|it| it.target().1)).collect();
        let word = |node: TrieNode| {
            let ((_, numbers), span) = levels.iter().find(|it| it.0.1.contains(&node.number()))?;
            let bytes = batch.data(*span).as_chunks().0[(node.number() - numbers.start) as usize];
            Some(DirectoryWord::from_word(u64::from_le_bytes(bytes)))
        };
        let page = |node: TrieNode| {
            let parent = node.parent().and_then(word).unwrap_or(DirectoryWord::Inherited);
            word(node)?.page(node, parent, &cx.geometry)
        };
        let nodes = levels.iter().flat_map(|it| it.0.1.clone()).filter_map(TrieNode::from_number);
        let found: Vec<_> = nodes.filter_map(|node| Some((node, Some(page(node)?)))).collect();
        let is_split = |node: TrieNode| {
            matches!(word(node), Some(DirectoryWord::Split(_)))
                && node.depth() < cx.geometry.shape().depth_cap
        };
        let leaf = levels.iter().map(|it| it.0.0).find(|&it| !is_split(it)).map(|node| {
            let why = format_args!("word {} of the directory names no page", node.number());
            page(node).map(|page| Leaf { node, page }).ok_or_else(|| Error::corrupt(why))
        });
        if leaf.is_none() {
            self.depth = levels.last().map_or(0, |it| it.0.0.depth());
        }
        cx.view.learn_directory(&found);
        leaf.transpose()
    }
}

/// The leaf that serves a hash, from the directory itself.
pub async fn resolve(section: &mut Pinned<impl SessionLane>, hash: KeyHash) -> Result<Leaf, Stop> {
    let known = section.cx.view.leaf(hash).map_or_else(|depth| depth, |leaf| leaf.node.depth());
    let mut path = Path::below(known);
    loop {
        section.batch.clear();
        path.post(hash, &mut section.batch, &section.cx);
        section.slow_round_trip().await?;
        if let Some(leaf) = path.absorb(hash, &section.batch, &mut section.cx)? {
            return Ok(leaf);
        }
    }
}

/// Caches the top of the directory, so that a first lookup costs no more than a later one.
pub async fn load_directory(worker: &mut Worker<impl SessionLane>) -> Result<(), Stop> {
    worker
        .pinned(async |section| {
            let geometry = section.cx.geometry;
            let depth = geometry.shape().depth_cap.min(TOP_DEPTH);
            section.batch.clear();
            let span = section.batch.read(geometry.node_address(TrieNode::ROOT), (16 << depth) - 8);
            section.slow_round_trip().await?;

            let words = section.batch.data(span).as_chunks().0;
            let (mut found, mut unvisited) =
                (Vec::new(), vec![(TrieNode::ROOT, DirectoryWord::Inherited)]);
            while let Some((node, parent)) = unvisited.pop() {
                match DirectoryWord::from_word(u64::from_le_bytes(
                    words[node.number() as usize - 1],
                )) {
                    word @ DirectoryWord::Split(_) if node.depth() < depth => {
                        unvisited.extend(node.children().map(|child| (child, word)));
                    }
                    word => found.push((node, word.page(node, parent, &geometry))),
                }
            }
            section.cx.view.learn_directory(&found);
            Ok(())
        })
        .await
}
