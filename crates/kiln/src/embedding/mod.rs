//! Vectors for texts, and scores for documents.

mod batch;

pub use batch::Batch;

use crate::{Error, Model, Prompt, Result};
use batch::Reading;
use kiln_models::embedding::{Embedder, Output, Reader, Text, Verdict};
use std::sync::Arc;

const SEND_TEXT: &str = "send text, which LangChain does with check_embedding_ctx_length=False";

/// How to embed. Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EmbedOptions {
    /// Keeps only so many of a vector's first numbers, which suits models trained for that.
    pub dimensions: Option<usize>,
    /// Cuts a text that is past the model's length, instead of refusing it.
    pub truncate: bool,
    /// Puts the model's prompt of that name before each text. Every model takes `query` and
    /// `document`. With none, a model adds only the prompt that its files make the default.
    pub prompt_name: Option<String>,
}

/// How to rerank. Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RerankOptions {
    /// What makes a document relevant, for a model that takes instructions, as Qwen3-Reranker does.
    pub instruction: Option<String>,
}

impl Model {
    /// Prepares a vector of length 1 for each text, with the model's own pooling and dense layers.
    /// This blocks while it tokenizes, and a wrong input fails here.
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
        let embedder = self.embedder(Output::Vector)?;
        let (width, limit) = (embedder.width(), self.info().context_length);
        let dimensions = options.dimensions.unwrap_or(width);
        if !(1..=width).contains(&dimensions) {
            return Err(Error::invalid("dimensions", format!("must be from 1 to {width}")));
        }
        let prompt = embedder.prompts.find(options.prompt_name.as_deref()).ok_or_else(|| {
            let names = embedder.prompts.names().join(", ");
            Error::invalid("prompt_name", format!("this model's prompts are {names}"))
        })?;
        let [start, end] = self.0.tokenizer.framing();
        let framing = start.len() + end.len();
        let skipped = match embedder.prompts.are_left_out && !prompt.is_empty() {
            true => start.len() + self.bare_tokens(embedder, prompt)?.len(),
            false => 0,
        };
        let texts = inputs.iter().map(|input| {
            let mut tokens = match input {
                Prompt::Text(text) => self.bare_tokens(embedder, &format!("{prompt}{text}"))?,
                Prompt::Tokens(tokens) if prompt.is_empty() => self.unframed(tokens)?,
                Prompt::Tokens(_) => {
                    return Err(Error::invalid(
                        "input",
                        format!("a prompt needs text; {SEND_TEXT}"),
                    ));
                }
            };
            if tokens.len() + framing > limit && !options.truncate {
                return Err(Error::PromptTooLong { tokens: tokens.len() + framing, limit });
            }
            tokens.truncate(limit.saturating_sub(framing));
            Ok(self.0.tokenizer.frame(&tokens, None)?)
        });
        self.batch(embedder, texts, Reading::Rows { skipped }, move |mut vector| {
            vector.truncate(dimensions);
            let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(1e-12);
            vector.into_iter().map(|x| x / length).collect()
        })
    }

    /// Prepares a score from 0 to 1 for each document, of how well it answers the query. A pair
    /// that is past the model's length is cut, the longer text first. It blocks as [`Model::embed`].
    pub fn rerank(
        &self,
        query: &str,
        documents: &[impl AsRef<str>],
        options: &RerankOptions,
    ) -> Result<Batch<f32>> {
        let embedder = self.embedder(Output::Score)?;
        let (documents, instruction) = (documents.iter().map(AsRef::as_ref), &options.instruction);
        if let Reader::Chat(verdict) = embedder.reader {
            let query = verdict.query(query, instruction.as_deref());
            return self.ask(embedder, verdict, &query, documents);
        }
        if instruction.is_some() {
            return Err(Error::invalid("instruction", "this model takes none"));
        }
        let framing = self.0.tokenizer.frame(&[], Some(&[]))?.len();
        let room = self.info().context_length.saturating_sub(framing);
        let prompt = embedder.prompts.find(None).unwrap_or_default();
        let query = self.bare_tokens(embedder, &format!("{prompt}{query}"))?;
        let pairs = documents.map(|document| {
            let document = self.bare_tokens(embedder, document)?;
            let [first, second] = share(room, [query.len(), document.len()]);
            Ok(self.0.tokenizer.frame(&query[..first], Some(&document[..second]))?)
        });
        self.batch(embedder, pairs, Reading::Rows { skipped: 0 }, sigmoid)
    }

    /// A chat for each document. They start alike, so the prefix cache has all but the document.
    fn ask<'a>(
        &self,
        embedder: &Arc<Embedder>,
        verdict: Verdict,
        query: &str,
        documents: impl Iterator<Item = &'a str>,
    ) -> Result<Batch<f32>> {
        let tokenizer = &self.0.tokenizer;
        let [Some(yes), Some(no)] = Verdict::ANSWERS.map(|answer| tokenizer.token_id(answer))
        else {
            return Err(Error::invalid("model", "its vocabulary lacks `yes` or `no`"));
        };
        let [start, end] = verdict.frame().map(|text| self.tokenize(&text, false));
        let (start, end) = (start?, end?);
        // The answer takes a place too.
        let room = self.info().context_length.checked_sub(start.len() + end.len() + 1);
        let room =
            room.ok_or_else(|| Error::invalid("model", "its context has no room for a pair"))?;
        let plain =
            |text: &str| -> Result<_> { Ok(self.read_text(|| tokenizer.encode_plain(text))?.0) };
        let query = plain(query)?;
        let chats = documents.map(|document| {
            let document = plain(&verdict.document(document))?;
            let [first, second] = share(room, [query.len(), document.len()]);
            let tokens = [&start, &query[..first], &document[..second], &end].concat();
            Ok(tokens.into_iter().map(|token| (token, 0)).collect())
        });
        self.batch(embedder, chats, Reading::Answers([yes, no]), sigmoid)
    }

    fn embedder(&self, output: Output) -> Result<&Arc<Embedder>> {
        self.0.embedder.as_ref().filter(|embedder| embedder.output == output).ok_or_else(|| {
            let (work, example) = match output {
                Output::Vector => ("give embeddings", "sentence-transformers/all-MiniLM-L6-v2"),
                Output::Score => ("rerank", "cross-encoder/ms-marco-MiniLM-L6-v2"),
            };
            let name = &self.info().name;
            Error::invalid("model", format!("{name} does not {work}; {example} is one that does"))
        })
    }

    fn bare_tokens(&self, embedder: &Embedder, text: &str) -> Result<Vec<u32>> {
        let lowered = embedder.lowercases.then(|| text.to_lowercase());
        self.tokenize(lowered.as_deref().unwrap_or(text), false)
    }

    /// Ids count as this model's only inside its own special tokens, which no other's ids are.
    fn unframed(&self, tokens: &[u32]) -> Result<Vec<u32>> {
        let [start, end] = self.0.tokenizer.framing();
        let is_own = start.len() + end.len() > 0
            && tokens.iter().all(|&token| (token as usize) < self.info().vocabulary);
        let inner = tokens.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
        inner.filter(|_| is_own).map(Vec::from).ok_or_else(|| {
            Error::invalid("input", format!("these token ids are not this model's; {SEND_TEXT}"))
        })
    }

    fn batch<T>(
        &self,
        embedder: &Arc<Embedder>,
        framed: impl Iterator<Item = Result<Text>>,
        reading: Reading,
        result: impl Fn(Vec<f32>) -> T + Send + Sync + 'static,
    ) -> Result<Batch<T>> {
        self.health()?;
        let (mut texts, mut charge) = (Vec::new(), self.account().charge(0)?);
        let vector_bytes = embedder.width().max(embedder.row_width) * size_of::<f32>();
        for text in framed {
            let text = text?;
            if !(1..=self.info().context_length).contains(&text.len()) {
                return Err(Error::invalid("input", "a text has no tokens, or no room for them"));
            }
            charge.resize(charge.bytes() + size_of_val(&*text) + vector_bytes)?;
            texts.push(text);
        }
        let (engine, embedder) = (self.0.engine.clone(), embedder.clone());
        Ok(Batch { engine, embedder, texts, reading, result: Box::new(result), _charge: charge })
    }
}

fn sigmoid(logit: Vec<f32>) -> f32 {
    1.0 / (1.0 + (-logit[0]).exp())
}

/// The lengths that two texts keep within `room`. The shorter keeps up to half of it.
fn share(room: usize, [first, second]: [usize; 2]) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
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
