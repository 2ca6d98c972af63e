//! What speculation costs, estimated from the backend's kind and the model's weights.

use kiln_program::op::Op;
use kiln_program::{Network, ProgramId};

/// On a CPU, multiplying a row by a weight takes about this share of the time to fetch a byte.
const CPU_ROW_PER_BYTE: f32 = 0.25;

/// Each row also has attention and logits of its own, whatever the weights.
const LEAST_CPU_ROW: f32 = 0.25;

/// On an H200, five rows take 1.8 times as long as one in f32, which is how a Mac multiplies them.
const GPU_ROW: f32 = 0.2;
const GPU_STALL: f32 = 0.2;

/// Rows come to share their experts, and to fill wider kernels.
const DEAREST_ROW: f32 = 0.45;

/// Shares of the time of a step with one row.
#[derive(Clone, Copy, Debug)]
pub(super) struct Prices {
    /// One more row in a step.
    pub row: f32,
    /// Waiting for a step's tokens before submitting the next.
    pub stall: f32,
}

impl Prices {
    pub fn new(network: &Network, runs_ahead: bool) -> Self {
        // What one row reads: all of a dense matrix, and only its own experts.
        let (mut weights, mut bytes, mut expert_bytes) = (0.0, f32::MIN_POSITIVE, 0.0);
        for node in &network.program(ProgramId::DECODER).nodes {
            let (share, routed) = match &node.op {
                Op::Embed(_) => continue,
                Op::ExpertLinear(op) => (op.chosen() as f32 / op.experts as f32, 1.0),
                _ => (1.0, 0.0),
            };
            for matrix in node.op.matrices() {
                weights += share * (matrix.rows() * matrix.columns()) as f32;
                bytes += share * matrix.bytes() as f32;
                expert_bytes += routed * share * matrix.bytes() as f32;
            }
        }
        let cpu_row = (CPU_ROW_PER_BYTE * weights / bytes).max(LEAST_CPU_ROW);
        let (row, stall) = if runs_ahead { (GPU_ROW, GPU_STALL) } else { (cpu_row, 0.0) };
        Self { row: (row + expert_bytes / bytes).min(DEAREST_ROW), stall }
    }
}
