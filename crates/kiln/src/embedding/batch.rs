//! Runs prepared texts through an embedder's body and head.

use crate::{Error, Result};
use futures_channel::mpsc::unbounded;
use futures_channel::oneshot;
use futures_util::StreamExt;
use kiln_engine::{EncoderJob, Engine, Event, LogitsProcessor, Request, Sink, Stopped};
use kiln_models::embedding::{Embedder, Encoder, Head, Pooled, Reader, Text};
use kiln_program::{PAGE_TOKENS, ProgramId, Step, TokenId};
use kiln_runtime::Charge;
use std::sync::{Arc, OnceLock};

/// The tokens that a causal model is given at once. The engine cuts them into steps.
const QUEUED_TOKENS: usize = 8192;

/// Texts that are ready for the model. No work is done until it is finished, and none once it is
/// dropped.
#[must_use = "nothing is computed until it is finished"]
pub struct Batch<T> {
    pub(super) engine: Engine,
    pub(super) embedder: Arc<Embedder>,
    pub(super) texts: Vec<Text>,
    pub(super) reading: Reading,
    pub(super) result: Box<dyn Fn(Vec<f32>) -> T + Send + Sync>,
    pub(super) _charge: Charge,
}

#[derive(Clone, Copy)]
pub(super) enum Reading {
    /// Pools a text's rows after the first so many.
    Rows { skipped: usize },
    /// Takes the first token's logit, less the second's, after the text.
    Answers([u32; 2]),
}

impl<T> Batch<T> {
    /// All that the model reads, with its special tokens.
    pub fn tokens(&self) -> usize {
        self.texts.iter().map(Vec::len).sum()
    }

    /// Blocks until there is a result for each text, and returns them in order.
    pub fn finish(self) -> Result<Vec<T>> {
        pollster::block_on(self.finish_async())
    }

    /// As [`Batch::finish`], for any executor. It submits a few texts at a time, so batches take
    /// turns.
    pub async fn finish_async(self) -> Result<Vec<T>> {
        let (mut results, mut rest) = (Vec::new(), &self.texts[..]);
        while !rest.is_empty() {
            let texts;
            let mut vectors = if let Reader::Encoder(encoder) = &self.embedder.reader {
                (texts, rest) = split(rest, Encoder::SHARED_ROWS);
                self.encode(encoder, texts.into()).await?
            } else {
                (texts, rest) = split(rest, QUEUED_TOKENS);
                self.decode(texts).await?
            };
            if let Some(&Head { program, width }) = self.embedder.head.as_ref() {
                let rows = move |kept: &[f32]| kept.chunks(width).map(Vec::from).collect();
                vectors = self.run(program, move || Head::step(&vectors), rows).await?;
            }
            if vectors.iter().flatten().any(|number| !number.is_finite()) {
                return Err(Error::Failed("the model's output is not finite".into()));
            }
            results.extend(vectors.into_iter().map(&self.result));
        }
        Ok(results)
    }

    fn empty_pool(&self) -> Pooled {
        let skipped = if let Reading::Rows { skipped } = self.reading { skipped } else { 0 };
        Pooled::new(self.embedder.pooling, self.embedder.row_width, skipped)
    }

    async fn encode(&self, encoder: &Encoder, texts: Arc<[Text]>) -> Result<Vec<Vec<f32>>> {
        let (empty, own, same) = (self.empty_pool(), encoder.clone(), texts.clone());
        let pool = move |mut kept: &[f32]| {
            let pooled = |text: &Text| {
                let (mut pooled, rows) = (empty.clone(), ..text.len() * empty.vector.len());
                pooled.add(kept.split_off(rows).unwrap_or_default());
                pooled.vector
            };
            texts.iter().map(pooled).collect()
        };
        self.run(encoder.program, move || own.step(&same), pool).await
    }

    /// `reduce` runs on the engine's thread, so that only one step's rows are ever in memory.
    async fn run(
        &self,
        program: ProgramId,
        step: impl Fn() -> Step + Send + Sync + 'static,
        reduce: impl FnOnce(&[f32]) -> Vec<Vec<f32>> + Send + 'static,
    ) -> Result<Vec<Vec<f32>>> {
        let (sender, reduced) = oneshot::channel();
        self.engine.encode(
            EncoderJob { program, step: Arc::new(step) },
            Box::new(move |kept| drop(sender.send(kept.map(|kept| reduce(&kept[0]))))),
        );
        Ok(reduced.await.map_err(|_| self.stopped())??)
    }

    async fn decode(&self, texts: &[Text]) -> Result<Vec<Vec<f32>>> {
        let (sender, mut outcomes) = unbounded();
        let work = texts.iter().enumerate().map(|(index, text)| {
            let prompt = Vec::from_iter(text.iter().map(|&(token, _)| TokenId(token))).into();
            let (lead, sender, mut pooled) = (Arc::default(), sender.clone(), self.empty_pool());
            let request = match self.reading {
                Reading::Rows { .. } => Request { prompt, keep_prompt: true, ..Request::default() },
                Reading::Answers(answers) => {
                    let processor = Box::new(Lead { answers, lead: Arc::clone(&lead) });
                    Request {
                        prompt,
                        max_tokens: 1,
                        processor: Some(processor),
                        ..Request::default()
                    }
                }
            };
            let sink: Sink = Box::new(move |event| match event {
                Event::Kept { values, .. } => pooled.add(&values[0]),
                Event::Finished(_) => {
                    let vector = lead.get().map_or_else(|| pooled.vector.clone(), |&it| vec![it]);
                    drop(sender.unbounded_send(Ok((index, vector))));
                }
                Event::Failed(failure) => drop(sender.unbounded_send(Err(failure))),
                _ => {}
            });
            (request, sink)
        });
        let _tickets = self.engine.submit_all(work.collect())?;
        drop(sender);
        let mut vectors = vec![Vec::new(); texts.len()];
        for _ in texts {
            let (index, vector) = outcomes.next().await.ok_or_else(|| self.stopped())??;
            vectors[index] = vector;
        }
        Ok(vectors)
    }

    fn stopped(&self) -> Stopped {
        self.engine.health().err().unwrap_or(Stopped::Shutdown)
    }
}

/// The first texts whose pages hold so many tokens, and the rest. A longer text goes alone.
fn split(texts: &[Text], tokens: usize) -> (&[Text], &[Text]) {
    let mut sum = 0;
    let fits = |text: &&Text| {
        sum += text.len().next_multiple_of(PAGE_TOKENS);
        sum <= tokens
    };
    texts.split_at(texts.iter().take(Head::ROWS).take_while(fits).count().max(1))
}

/// Notes how far one answer's logit is ahead of the other's.
struct Lead {
    answers: [u32; 2],
    lead: Arc<OnceLock<f32>>,
}

impl LogitsProcessor for Lead {
    fn process(&mut self, _: &[TokenId], logits: &mut [f32]) {
        let [yes, no] = self.answers.map(|token| logits[token as usize]);
        self.lead.get_or_init(|| yes - no);
    }
}
