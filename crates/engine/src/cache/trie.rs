//! The prefix trie: a node for each full page of tokens, evicted from the leaves.

use super::content::{PageKey, PrefixName};
use kiln_program::PageId;
use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NodeId(u32);

impl NodeId {
    /// The empty prefix.
    pub const ROOT: Self = Self(0);
}

#[derive(Debug, Default)]
struct Node {
    parent: NodeId,
    key: PageKey,
    name: PrefixName,
    /// Nearly always one, so a search beats a hash.
    children: Vec<NodeId>,
    /// One for each pool whose pages a sequence keeps whole.
    pages: Vec<PageId>,
    /// The sequences whose published pages end here. They hold up the ancestors too.
    pins: u32,
    last_used: u64,
}

#[derive(Debug)]
pub(super) struct Trie {
    nodes: Vec<Node>,
    vacant: Vec<NodeId>,
    /// The leaves with no pin, least recently used first.
    evictable: BTreeSet<(u64, NodeId)>,
    clock: u64,
}

impl Trie {
    pub fn new() -> Self {
        let root = Node { pins: 1, ..Node::default() };
        Self { nodes: vec![root], vacant: Vec::new(), evictable: BTreeSet::new(), clock: 0 }
    }

    /// Not counting the root.
    pub fn len(&self) -> usize {
        self.nodes.len() - self.vacant.len() - 1
    }

    pub fn child(&self, parent: NodeId, key: &PageKey) -> Option<NodeId> {
        self.node(parent).children.iter().copied().find(|&child| self.node(child).key == *key)
    }

    /// Once a node is evicted, its id has the root's name or another's.
    pub fn name(&self, id: NodeId) -> PrefixName {
        self.node(id).name
    }

    pub fn pages(&self, id: NodeId) -> &[PageId] {
        &self.node(id).pages
    }

    pub fn insert(&mut self, parent: NodeId, key: PageKey, pages: Vec<PageId>) -> NodeId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.nodes.push(Node::default());
            NodeId(self.nodes.len() as u32 - 1)
        });
        let name = key.name_after(self.name(parent));
        self.change(id, |node| *node = Node { parent, key, name, pages, ..Node::default() });
        self.change(parent, |node| node.children.push(id));
        id
    }

    pub fn pin(&mut self, id: NodeId) {
        self.change(id, |node| node.pins += 1);
    }

    pub fn unpin(&mut self, id: NodeId) {
        self.clock += 1;
        let now = self.clock;
        self.change(id, |node| (node.pins, node.last_used) = (node.pins - 1, now));
    }

    /// Removes the least recently used leaf, and returns the id and pages that it had.
    pub fn evict(&mut self) -> Option<(NodeId, Vec<PageId>)> {
        let (_, id) = self.evictable.pop_first()?;
        let leaf = std::mem::take(&mut self.nodes[id.0 as usize]);
        self.vacant.push(id);
        self.change(leaf.parent, |parent| {
            parent.children.retain(|&child| child != id);
            parent.last_used = parent.last_used.max(leaf.last_used);
        });
        Some((id, leaf.pages))
    }

    fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }

    /// Keeps `evictable` true to the node.
    fn change(&mut self, id: NodeId, edit: impl FnOnce(&mut Node)) {
        let node = &mut self.nodes[id.0 as usize];
        self.evictable.remove(&(node.last_used, id));
        edit(node);
        if node.pins == 0 && node.children.is_empty() {
            self.evictable.insert((node.last_used, id));
        }
    }
}
