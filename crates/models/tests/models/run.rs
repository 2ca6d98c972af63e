//! Runs one sequence on the reference backend.

use kiln_program::pick::Pick;
use kiln_program::reference::ReferenceDevice;
use kiln_program::{
    Backend, Capacity, Device, KvFormat, Limits, Network, PAGE_TOKENS, PageId, ProgramId,
    Recurrence, Sequence, SlotId, Step, Token, TokenId,
};

pub struct Runner {
    pub backend: Box<dyn Backend>,
    pages: Vec<Vec<PageId>>,
    context: usize,
}

impl Runner {
    pub fn new(network: &Network, length: usize) -> Self {
        let limits = Limits {
            step_rows: length,
            output_rows: length,
            sequences: 1,
            context: length,
            kv_format: KvFormat::default(),
            drafts: false,
        };
        let (pages, pools) = (length.div_ceil(PAGE_TOKENS), network.pools.len());
        let capacity = Capacity { pages: vec![pages; pools], slots: 1, media_rows: 0 };
        let backend = ReferenceDevice.load(network, &limits, &capacity, &|_| {}).unwrap();
        Self { backend, pages: vec![(0..pages as u32).map(PageId).collect(); pools], context: 0 }
    }

    /// Appends tokens, and returns a row of logits for each.
    pub fn feed(&mut self, tokens: &[u32]) -> Vec<Vec<f32>> {
        let (context, rows) = (self.context, tokens.len());
        let source = (context > 0).then_some(SlotId(0));
        let sequence = Sequence {
            rows: 0..rows,
            context,
            pages: self.pages.clone(),
            recurrence: Some(Recurrence { source, ..Recurrence::default() }),
            ..Sequence::default()
        };
        let step = Step {
            tokens: tokens.iter().map(|&token| Token::Known(TokenId(token))).collect(),
            positions: (context..context + rows).map(|position| [position as u32; 3]).collect(),
            sequences: vec![sequence],
            outputs: (0..rows as u32).collect(),
            ..Step::default()
        };
        self.context += rows;
        self.backend.forward(ProgramId::DECODER, &step).unwrap();
        self.backend.pick(&vec![Pick { return_logits: true, ..Pick::default() }; rows]).unwrap();
        let logits = self.backend.wait().unwrap().logits;
        logits.chunks(logits.len() / rows).map(<[f32]>::to_vec).collect()
    }
}

/// The log-probability of each token but the first. The last few are decoded one by one.
pub fn score(network: &Network, tokens: &[u32]) -> Vec<f32> {
    let mut runner = Runner::new(network, tokens.len());
    let (prompt, rest) = tokens.split_at(tokens.len() - 4);
    let rows = [prompt].into_iter().chain(rest.chunks(1)).flat_map(|tokens| runner.feed(tokens));
    let logprob = |(row, &token): (Vec<f32>, &u32)| {
        let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
        row[token as usize] - total.ln() as f32
    };
    rows.zip(&tokens[1..]).map(logprob).collect()
}

pub fn worst_gap(left: &[f32], right: &[f32]) -> f32 {
    assert_eq!(left.len(), right.len());
    left.iter().zip(right).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}
