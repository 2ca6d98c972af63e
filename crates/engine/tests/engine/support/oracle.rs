//! The expected answers: one sequence on a fresh backend, with no engine.

use super::Load;
use kiln_engine::{Generated, Prompt};
use kiln_program::pick::{Pick, most_likely};
use kiln_program::{
    Capacity, KvFormat, Limits, NO_ROW, Network, PAGE_TOKENS, PageId, ProgramId, Recurrence,
    Sequence, Step, Token, TokenId,
};

pub struct Answer {
    /// The greedy reply.
    pub tokens: Vec<TokenId>,
    /// The logits after each token of the prompt, and after each of the reply but the last.
    pub logits: Vec<Vec<f32>>,
    /// The decoder's kept value, for the prompt.
    pub kept: Vec<f32>,
}

impl Answer {
    pub fn new(load: Load, network: &Network, prompt: &Prompt, count: usize) -> Self {
        let (length, context) = (prompt.tokens.len(), prompt.tokens.len() + count + 32);
        let pages = context.div_ceil(PAGE_TOKENS);
        let limits = Limits {
            step_rows: length,
            output_rows: length,
            sequences: 1,
            context,
            kv_format: KvFormat::default(),
            drafts: false,
        };
        let capacity =
            Capacity { pages: vec![pages; network.pools.len()], slots: 1, media_rows: length };
        let mut backend = load(network, &limits, &capacity);
        let pages = vec![(0..pages as u32).map(PageId).collect::<Vec<_>>(); network.pools.len()];

        if let Some(source) = &prompt.source {
            let mut step = (source.job.step)();
            step.sequences[0].pages.clone_from(&pages);
            backend.forward(source.job.program, &step).unwrap();
        }
        let mut media_rows = vec![NO_ROW; length];
        for span in &prompt.media {
            span.tokens.clone().for_each(|token| media_rows[token] = token as u32);
            for job in &span.jobs {
                let mut step = (job.step)();
                step.tables[0].iter_mut().for_each(|row| *row += span.tokens.start as u32);
                backend.forward(job.program, &step).unwrap();
            }
        }
        let position = |index: usize| match &prompt.positions {
            Some(positions) if index < length => positions.prompt[index],
            Some(positions) => [positions.next + (index - length) as u32; 3],
            None => [index as u32; 3],
        };
        let two_way = prompt.media.iter().filter(|span| span.two_way);
        let mut two_way = two_way.map(|span| span.tokens.clone()).collect();

        let mut answer = Self { tokens: Vec::new(), logits: Vec::new(), kept: Vec::new() };
        let mut input = prompt.tokens.clone();
        for _ in 0..count.max(1) {
            let (context, rows) = (answer.logits.len(), input.len());
            let source = (context > 0).then(Default::default);
            let sequence = Sequence {
                rows: 0..rows,
                context,
                pages: pages.clone(),
                recurrence: Some(Recurrence { source, ..Recurrence::default() }),
                two_way: std::mem::take(&mut two_way),
            };
            let step = Step {
                tokens: input.iter().copied().map(Token::Known).collect(),
                positions: (context..context + rows).map(position).collect(),
                sequences: vec![sequence],
                outputs: (0..rows as u32).collect(),
                media_rows: std::mem::take(&mut media_rows),
                ..Step::default()
            };
            backend.forward(ProgramId::DECODER, &step).unwrap();
            backend.pick(&vec![Pick { return_logits: true, ..Pick::default() }; rows]).unwrap();
            let logits = backend.wait().unwrap().logits.chunks(network.vocabulary());
            answer.logits.extend(logits.map(<[f32]>::to_vec));
            if context == 0 {
                let kept = network.program(ProgramId::DECODER).kept[0];
                answer.kept = backend.read(ProgramId::DECODER, kept).unwrap();
            }
            input = vec![most_likely(&answer.logits[context + rows - 1])];
            answer.tokens.push(input[0]);
        }
        answer.tokens.truncate(count);
        answer
    }

    /// The logprob of `token` at that index of the sequence.
    pub fn logprob(&self, index: usize, token: TokenId) -> f32 {
        let logits = &self.logits[index - 1];
        let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
        (f64::from(logits[token.index()]) - total.ln()) as f32
    }

    /// Checks a reply, or the start of one, to a prompt of that length.
    #[track_caller]
    pub fn assert_starts_with(&self, prompt_length: usize, reply: &[Generated]) {
        for (index, Generated { token, logprobs }) in reply.iter().enumerate() {
            assert_eq!(*token, self.tokens[index], "token {index}");
            if let Some(logprobs) = logprobs {
                assert_near(logprobs.logprob, self.logprob(prompt_length + index, *token));
            }
        }
    }
}

/// The logits are the same, so only the rounding of the softmax differs.
#[track_caller]
pub fn assert_near(found: f32, expected: f32) {
    assert!((found - expected).abs() < 4e-6, "{found} is not {expected}");
}
