//! Reads the directory, down a hash's path or across its top.
//!
//! The words of one round are read in no order. That is enough: a split is final, so any page
//! that they yield was current at some moment of the round.

use fabric::{Batch, Verb};
use layouts::index::{DirectoryWord, KeyHash, Leaf, TrieNode};

use crate::{
    Error,
    protocol::engine::{Pinned, SessionLane, Stop, Worker},
    state::Context,
};

/// How many levels one round reads.
const LEVELS: u8 = 8;
/// The levels that a new session reads at once: 64 KiB, which is all for two million keys.
const TOP_DEPTH: u8 = 12;

/// A search for the page that serves a hash.
#[derive(Clone, Copy, Debug, Default)]
pub struct Path {
    /// Where to start: at the root, or at a node that is known to be split.
    depth: u8,
    first_verb: u16,
}

impl Path {
    /// A search that relies on the path having a node at this depth.
    pub const fn below(depth: u8) -> Self {
        Self { depth: depth.saturating_sub(1), first_verb: 0 }
    }

    fn nodes(self, hash: KeyHash, cx: &Context) -> impl Iterator<Item = TrieNode> + use<> {
        let deepest = cx.geometry.shape().depth_cap.min(self.depth + LEVELS - 1);
        (self.depth..=deepest).map(move |depth| TrieNode::on_path(hash, depth))
    }

    pub fn post(&mut self, hash: KeyHash, batch: &mut Batch, cx: &Context) {
        self.first_verb = batch.verbs().len() as u16;
        self.nodes(hash, cx).for_each(|node| _ = batch.read(cx.geometry.node_address(node), 8));
    }

    /// The leaf, or none if it lies deeper and another round is needed.
    pub fn absorb(
        &mut self,
        hash: KeyHash,
        batch: &Batch,
        cx: &mut Context,
    ) -> Result<Option<Leaf>, Error> {
        let mut parent = DirectoryWord::Inherited;
        for (node, verb) in self.nodes(hash, cx).zip(&batch.verbs()[self.first_verb.into()..]) {
            let Verb::Read { span, .. } = *verb else { continue };
            let word = DirectoryWord::from_word(batch.word(span));
            if matches!(word, DirectoryWord::Split(_))
                && node.depth() < cx.geometry.shape().depth_cap
            {
                (parent, self.depth) = (word, node.depth());
                continue;
            }
            let page = word.page(node, parent, &cx.geometry).ok_or_else(|| {
                Error::corrupt(format_args!(
                    "word {} of the directory names no page",
                    node.number()
                ))
            })?;
            cx.view.learn_directory(&[(node, Some(page))]);
            return Ok(Some(Leaf { node, page }));
        }
        Ok(None)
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
