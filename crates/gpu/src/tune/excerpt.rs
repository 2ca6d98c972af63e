//! The first layers of a model, which stand for all of them.

use kiln_program::op::Op;
use kiln_program::{Network, Program, Space};
use std::collections::HashSet;

/// Several times what a GPU's caches hold.
const LEAST_BYTES: u64 = 256 << 20;

/// The shortest start of the decoder that has every kind of layer, and enough weights.
pub fn excerpt(network: &Network) -> Network {
    let decoder = &network.programs[0];
    let in_layers = |node: &&kiln_program::Node| {
        node.output.is_none_or(|output| decoder.buffer(output).space == Space::Step)
    };
    let nodes: Vec<_> = decoder.nodes.iter().take_while(in_layers).cloned().collect();
    let (mut kinds, mut bytes, mut length) = (HashSet::new(), 0, 0);
    for (index, node) in nodes.iter().enumerate() {
        let matrices = node.op.matrices();
        let shapes: Vec<_> = matrices.iter().map(|m| (m.rows(), m.columns(), m.format())).collect();
        let widths: Vec<_> = node.op.inputs().iter().map(|input| input.width).collect();
        let is_new = kinds.insert((node.op.name(), shapes, widths));
        // A layer ends in a product or a sum. Cutting it elsewhere would part ops that fuse.
        let ends_layer = |op: &Op| matches!(op, Op::Linear(_) | Op::Combine(_));
        let is_open = length == index && index > 0 && !ends_layer(&nodes[index - 1].op);
        if is_new || bytes < LEAST_BYTES || is_open {
            length = index + 1;
        }
        if !matches!(node.op, Op::Embed(_) | Op::EmbedNgrams(_)) {
            bytes += matrices.iter().map(|matrix| matrix.bytes()).sum::<u64>();
        }
    }
    let nodes = nodes[..length].to_vec();
    let (mut caches, mut states) = (0, 0);
    for node in &nodes {
        if let Op::StoreKv(store) = &node.op {
            caches = caches.max(store.cache.index() + 1);
        } else if let Op::IndexScores(scores) = &node.op {
            caches = caches.max(scores.cache.index() + 1);
        } else if let Some(state) = node.op.state() {
            states = states.max(state.index() + 1);
        }
    }
    Network {
        programs: vec![Program { nodes, logits: None, kept: Vec::new(), ..decoder.clone() }],
        caches: network.caches[..caches].to_vec(),
        states: network.states[..states].to_vec(),
        ..network.clone()
    }
}
