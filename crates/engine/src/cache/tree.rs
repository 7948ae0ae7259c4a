//! The prefixes whose pages are on the device, as a tree with a node for each page.
//!
//! Siblings may hold the same tokens. They are never merged, since prompt and decode kernels
//! differ by rounding, and a snapshot belongs with the pages that it was computed from.

use std::sync::Arc;

use rorqual_ops::PAGE_TOKENS;

use super::disk::PageKey;
use crate::pages::{Pages, pages_for};
use crate::state::Snapshot;

/// Using a prefix keeps its snapshots alive at this spacing. Those between age.
const LANDMARK_SPACING: usize = 2048;

#[derive(Default)]
struct Node {
    parent: Option<u32>,
    children: Vec<u32>,
    /// Those whose rows are final. A sequence may be writing more after them.
    tokens: Vec<u32>,
    /// Of lengths that end in this page, each with its last use.
    snapshots: Vec<(Arc<Snapshot>, u64)>,
    used: u64,
    /// The key of a full page that has been on disk.
    key: Option<PageKey>,
}

/// Where a sequence can be resumed.
pub(crate) struct Hit {
    pub at: Arc<Snapshot>,
    /// Through the last token of `at`.
    pub pages: Vec<u32>,
    /// The longest prefix that the tree has, whether or not it can be resumed.
    pub common: usize,
}

pub(crate) struct Tree {
    /// By page.
    nodes: Vec<Node>,
    roots: Vec<u32>,
    needs_snapshots: bool,
    pub snapshot_bytes: u64,
    budget: u64,
    clock: u64,
}

pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    let blocks = a.as_chunks::<64>().0.iter().zip(b.as_chunks::<64>().0);
    let start = 64 * blocks.take_while(|(a, b)| a == b).count();
    let rest = a[start..].iter().zip(&b[start..]);
    start + rest.take_while(|(a, b)| a == b).count()
}

impl Tree {
    pub fn new(pages: usize, needs_snapshots: bool, budget: u64) -> Self {
        Self {
            nodes: std::iter::repeat_with(Node::default).take(pages).collect(),
            roots: Vec::new(),
            needs_snapshots,
            snapshot_bytes: 0,
            budget,
            clock: 0,
        }
    }

    /// The longest start of `tokens` that can be resumed, where the first `prompt` of them are a
    /// prompt. The last token is always left to run, since its logits are needed.
    pub fn find(&self, tokens: &[u32], prompt: usize) -> Hit {
        let plain = |length| {
            Arc::new(Snapshot {
                length,
                whole_from: 0,
                rings: Vec::new(),
            })
        };
        let tokens = &tokens[..tokens.len() - 1];
        let (mut at, mut last, mut common) = (plain(0), None, 0);
        let mut unvisited: Vec<(u32, usize)> = self.roots.iter().map(|&page| (page, 0)).collect();
        while let Some((page, start)) = unvisited.pop() {
            let node = &self.nodes[page as usize];
            let end = start + common_prefix(&node.tokens, &tokens[start..]);
            common = common.max(end);
            if !self.needs_snapshots && end > at.length {
                (at, last) = (plain(end), Some(page));
            }
            for (snapshot, _) in &node.snapshots {
                if (at.length + 1..=end).contains(&snapshot.length) && snapshot.whole_from <= prompt
                {
                    (at, last) = (snapshot.clone(), Some(page));
                }
            }
            if end == start + PAGE_TOKENS {
                unvisited.extend(node.children.iter().map(|&child| (child, end)));
            }
        }
        let parent = |&page: &u32| self.nodes[page as usize].parent;
        let mut pages: Vec<u32> = std::iter::successors(last, parent).collect();
        pages.reverse();
        Hit { at, pages, common }
    }

    /// Notes that a hit was used.
    pub fn touch(&mut self, hit: &Hit) {
        self.clock += 1;
        let mut landmark = 0;
        for &page in &hit.pages {
            let node = &mut self.nodes[page as usize];
            node.used = self.clock;
            for (snapshot, used) in &mut node.snapshots {
                if snapshot.length >= landmark + LANDMARK_SPACING || Arc::ptr_eq(snapshot, &hit.at)
                {
                    (landmark, *used) = (snapshot.length, self.clock);
                }
            }
        }
    }

    /// How many of a page's tokens are final.
    pub fn filled(&self, page: u32) -> usize {
        self.nodes[page as usize].tokens.len()
    }

    pub fn key(&mut self, page: u32) -> &mut Option<PageKey> {
        &mut self.nodes[page as usize].key
    }

    /// Keeps `tokens`, whose rows are final in a sequence's `list` of pages.
    pub fn add(&mut self, tokens: &[u32], list: &[u32], pages: &mut Pages) {
        self.clock += 1;
        let mut parent = None;
        for (tokens, &page) in tokens.chunks(PAGE_TOKENS).zip(list) {
            if !pages.is_kept(page) {
                pages.set_kept(page, true);
                self.children(parent).push(page);
            }
            let node = &mut self.nodes[page as usize];
            let new = tokens.get(node.tokens.len()..).unwrap_or_default();
            node.tokens.extend_from_slice(new);
            (node.parent, node.used) = (parent, self.clock);
            parent = Some(page);
        }
    }

    /// Keeps a snapshot of tokens that were added with this `list`.
    pub fn add_snapshot(&mut self, snapshot: Arc<Snapshot>, list: &[u32]) {
        if !self.needs_snapshots {
            return;
        }
        self.snapshot_bytes += cost(&snapshot);
        let node = &mut self.nodes[list[pages_for(snapshot.length) - 1] as usize];
        node.snapshots.push((snapshot, self.clock));
        while self.snapshot_bytes > self.budget {
            let nodes = self.nodes.iter().enumerate();
            let all = nodes.flat_map(|(page, node)| {
                let snapshots = node.snapshots.iter().enumerate();
                snapshots.map(move |(index, &(_, used))| (used, page, index))
            });
            let (_, page, index) = all.min().expect("the bytes are those of snapshots");
            self.snapshot_bytes -= cost(&self.nodes[page].snapshots.remove(index).0);
        }
    }

    /// Gives up pages, the least recently used first, until `count` are free or none can go.
    pub fn make_room(&mut self, count: usize, pages: &mut Pages) {
        while pages.free() < count {
            let leaves = (0..).zip(&self.nodes).filter(|&(page, node)| {
                pages.is_kept(page) && !pages.is_in_use(page) && node.children.is_empty()
            });
            // A leaf that lacks a snapshot where one is needed can never be resumed.
            let worth = |(_, node): &(u32, &Node)| (!node.snapshots.is_empty(), node.used);
            let Some((page, _)) = leaves.min_by_key(worth) else {
                return;
            };
            let node = std::mem::take(&mut self.nodes[page as usize]);
            self.children(node.parent).retain(|&child| child != page);
            let snapshots = node.snapshots.iter().map(|(snapshot, _)| cost(snapshot));
            self.snapshot_bytes -= snapshots.sum::<u64>();
            pages.set_kept(page, false);
        }
    }

    fn children(&mut self, parent: Option<u32>) -> &mut Vec<u32> {
        match parent {
            Some(page) => &mut self.nodes[page as usize].children,
            None => &mut self.roots,
        }
    }
}

fn cost(snapshot: &Snapshot) -> u64 {
    (size_of::<Snapshot>() + snapshot.rings.len()) as u64
}
