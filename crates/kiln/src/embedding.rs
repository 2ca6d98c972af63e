//! Vectors for texts, and scores for documents.

use crate::{Error, Model, Prompt, Result};
use futures_channel::oneshot;
use kiln_engine::{EncoderJob, Engine};
use kiln_models::embedding::{Embedder, Output, Text};
use kiln_runtime::Charge;
use std::sync::Arc;

/// How to embed. Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EmbedOptions {
    /// Keeps only so many of a vector's first numbers, which suits models trained for that.
    pub dimensions: Option<usize>,
    /// Cuts a text that is past the model's length, instead of refusing it.
    pub truncate: bool,
}

/// Texts that are ready for the model. No work is done until it is finished, and none once it is
/// dropped.
#[must_use = "nothing is computed until it is finished"]
pub struct Batch<T> {
    engine: Engine,
    embedder: Arc<Embedder>,
    texts: Vec<Text>,
    result: Box<dyn Fn(Vec<f32>) -> T + Send + Sync>,
    _charge: Charge,
}

impl Model {
    /// Prepares a vector of length 1 for each text, with the model's own pooling. No prefix is
    /// added, such as E5's `query: `. This blocks while it tokenizes, and a wrong input fails here.
    ///
    /// ```no_run
    /// use kiln::{EmbedOptions, LoadOptions, Model, Prompt};
    ///
    /// let model = Model::load("sentence-transformers/all-MiniLM-L6-v2", &LoadOptions::default())?;
    /// let texts = [Prompt::Text("A kiln fires clay.".into())];
    /// let vectors = model.embed(&texts, &EmbedOptions::default())?.finish()?;
    /// # Ok::<(), kiln::Error>(())
    /// ```
    pub fn embed(&self, inputs: &[Prompt], options: &EmbedOptions) -> Result<Batch<Vec<f32>>> {
        let embedder = self.embedder(|output| output != Output::Score, "give embeddings")?;
        let dimensions = options.dimensions.unwrap_or(embedder.width);
        if !(1..=embedder.width).contains(&dimensions) {
            return Err(Error::invalid(
                "dimensions",
                format!("must be from 1 to {}", embedder.width),
            ));
        }
        let texts = inputs.iter().map(|input| {
            let mut tokens = match input {
                Prompt::Text(text) => self.bare_tokens(embedder, text)?,
                Prompt::Tokens(tokens) => self.unframed(tokens)?,
            };
            let framing = self.0.tokenizer.frame(&[], None)?.len();
            if tokens.len() + framing > embedder.context && !options.truncate {
                return Err(Error::PromptTooLong {
                    tokens: tokens.len() + framing,
                    limit: embedder.context,
                });
            }
            tokens.truncate(embedder.context.saturating_sub(framing));
            Ok(self.0.tokenizer.frame(&tokens, None)?)
        });
        self.batch(embedder, texts, move |mut vector| {
            vector.truncate(dimensions);
            let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(1e-12);
            vector.into_iter().map(|x| x / length).collect()
        })
    }

    /// Prepares a score from 0 to 1 for each document, of how well it answers the query. A pair
    /// that is past the model's length is cut, the longer text first. It blocks as [`Model::embed`].
    pub fn rerank(&self, query: &str, documents: &[impl AsRef<str>]) -> Result<Batch<f32>> {
        let embedder = self.embedder(|output| output == Output::Score, "rerank")?;
        let room = embedder.context.saturating_sub(self.0.tokenizer.frame(&[], Some(&[]))?.len());
        let query = self.bare_tokens(embedder, query)?;
        let pairs = documents.iter().map(|document| {
            let document = self.bare_tokens(embedder, document.as_ref())?;
            let [first, second] = share(room, [query.len(), document.len()]);
            Ok(self.0.tokenizer.frame(&query[..first], Some(&document[..second]))?)
        });
        self.batch(embedder, pairs, |logit| 1.0 / (1.0 + (-logit[0]).exp()))
    }

    fn embedder(&self, is_able: fn(Output) -> bool, work: &str) -> Result<&Arc<Embedder>> {
        let embedder = self.0.embedder.as_ref().filter(|embedder| is_able(embedder.output));
        embedder
            .ok_or_else(|| Error::invalid("model", format!("{} does not {work}", self.info().name)))
    }

    fn bare_tokens(&self, embedder: &Embedder, text: &str) -> Result<Vec<u32>> {
        let lowered = embedder.lowercases.then(|| text.to_lowercase());
        self.tokenize(lowered.as_deref().unwrap_or(text), false)
    }

    /// Ids count as this model's only inside its own special tokens, which no other's ids are.
    fn unframed(&self, tokens: &[u32]) -> Result<Vec<u32>> {
        let framing: Vec<_> = self.tokenize("", true)?;
        let (start, end) = framing.split_at(framing.len().min(1));
        let known = tokens.iter().all(|&token| (token as usize) < self.info().vocabulary);
        let inner =
            tokens.strip_prefix(start).and_then(|rest| rest.strip_suffix(end)).filter(|_| known);
        let reason = "these token ids are not this model's; send text, which LangChain does with \
                      check_embedding_ctx_length=False";
        inner.map(Vec::from).ok_or_else(|| Error::invalid("input", reason))
    }

    fn batch<T>(
        &self,
        embedder: &Arc<Embedder>,
        framed: impl Iterator<Item = Result<Text>>,
        result: impl Fn(Vec<f32>) -> T + Send + Sync + 'static,
    ) -> Result<Batch<T>> {
        self.health()?;
        let (mut texts, mut charge) = (Vec::new(), self.account().charge(0)?);
        for text in framed {
            let text = text?;
            if !(1..=embedder.context).contains(&text.len()) {
                return Err(Error::invalid("input", "a text has no tokens, or no room for them"));
            }
            charge
                .resize(charge.bytes() + size_of_val(&*text) + embedder.width * size_of::<f32>())?;
            texts.push(text);
        }
        let (engine, embedder) = (self.0.engine.clone(), embedder.clone());
        Ok(Batch { engine, embedder, texts, result: Box::new(result), _charge: charge })
    }
}

/// The lengths that two texts keep within `room`. The shorter keeps up to half of it.
fn share(room: usize, [first, second]: [usize; 2]) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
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

    /// As [`Batch::finish`], for any executor. It submits a step at a time, so batches take turns.
    pub async fn finish_async(self) -> Result<Vec<T>> {
        let (mut results, mut rest) = (Vec::new(), &self.texts[..]);
        while !rest.is_empty() {
            let texts;
            (texts, rest) = rest.split_at(self.embedder.texts_in_step(rest));
            let pooled = self.run(texts.into()).await?;
            if pooled.iter().flatten().any(|number| !number.is_finite()) {
                return Err(Error::Failed("the model's output is not finite".into()));
            }
            results.extend(pooled.into_iter().map(&self.result));
        }
        Ok(results)
    }

    async fn run(&self, texts: Arc<[Text]>) -> Result<Vec<Vec<f32>>> {
        let ((sender, pooled), embedder) = (oneshot::channel(), self.embedder.clone());
        let (model, same) = (embedder.clone(), texts.clone());
        let job =
            EncoderJob { program: embedder.program, step: Arc::new(move || model.step(&same)) };
        // Pooling on the engine's thread keeps only one step's rows in memory.
        self.engine.encode(
            job,
            Box::new(move |kept| {
                drop(sender.send(kept.map(|kept| embedder.pool(&texts, &kept[0]))))
            }),
        );
        let stopped = |_| self.engine.health().err().unwrap_or(kiln_engine::Stopped::Shutdown);
        Ok(pooled.await.map_err(stopped)??)
    }
}

#[cfg(test)]
mod tests {
    /// As the `tokenizers` library cuts with `longest_first`.
    #[test]
    fn the_longer_text_of_a_pair_is_cut_first() {
        for (lengths, kept) in [
            ([2, 3], [2, 3]),
            ([2, 30], [2, 7]),
            ([30, 2], [7, 2]),
            ([20, 30], [4, 5]),
            ([30, 20], [5, 4]),
        ] {
            assert_eq!(super::share(9, lengths), kept);
        }
    }
}
