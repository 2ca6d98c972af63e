//! A loaded model: its engine and its text side.

use crate::vision::Vision;
use crate::{GenerateOptions, MemoryPlan, Result, Sampling, Stats, Work};
use kiln_chat::{ChatTemplate, Guides, Tokenizer};
use kiln_engine::{DiskModel, DiskStats, Engine};
use kiln_models::vision::NoTower;
use kiln_runtime::Account;
use kiln_speech::Transcriber;
use std::fmt;
use std::sync::Arc;

/// A model that is ready to serve. Clones share it, and dropping the last one frees its memory.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Loaded>, pub(crate) Account);

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(self.info()).finish()
    }
}

pub(crate) struct Loaded {
    pub info: ModelInfo,
    pub plan: MemoryPlan,
    pub sampling: Sampling,
    pub host: Arc<kiln_runtime::Host>,
    pub engine: Engine,
    pub disk: Option<DiskModel>,
    pub tokenizer: Tokenizer,
    /// A missing or broken template fails only chats.
    pub template: kiln_chat::Result<ChatTemplate>,
    pub guides: Guides,
    pub end_tokens: Vec<u32>,
    pub transcriber: Option<Transcriber>,
    pub embedder: Option<Arc<kiln_models::embedding::Embedder>>,
    pub vision: Result<Vision, NoTower>,
}

/// What was loaded, and what it can do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The hub name or folder, as it was given.
    pub name: String,
    /// The architecture.
    pub family: String,
    /// What it runs on, in words.
    pub device: String,
    /// Why it runs slower than it might: on the CPU, or on a plainer kernel. A sentence for each.
    pub fallbacks: Vec<String>,
    /// The most tokens in a prompt and its reply.
    pub context_length: usize,
    /// Token ids are below this.
    pub vocabulary: usize,
    /// Whether it chats and completes text.
    pub chats: bool,
    /// Whether messages may hold images.
    pub takes_images: bool,
    /// Whether it turns speech into text.
    pub transcribes: bool,
    /// What it is for.
    pub work: Work,
}

impl Model {
    /// What was loaded, and what it can do.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// The memory that it may take, and what that buys.
    pub fn memory_plan(&self) -> &MemoryPlan {
        &self.0.plan
    }

    /// The load now, and the totals so far.
    pub fn stats(&self) -> Stats {
        let mut stats = self.0.engine.stats();
        if let Some(transcriber) = &self.0.transcriber {
            // Between two of its windows, a recording is not in the engine.
            (stats.running, stats.waiting) = transcriber.load();
        }
        stats
    }

    /// What its [`DiskCache`](crate::DiskCache) has done for it; zeros without one.
    pub fn disk_stats(&self) -> DiskStats {
        self.0.disk.as_ref().map(DiskModel::stats).unwrap_or_default()
    }

    /// Fails, with the cause, once the model can no longer generate.
    pub fn health(&self) -> Result<()> {
        Ok(self.0.engine.health()?)
    }

    /// Frees the model's memory now, for every clone. Unfinished and later requests fail.
    pub fn shut_down(&self) {
        self.0.engine.shutdown();
    }

    /// One reply, sampled as the model's `generation_config.json` recommends, but for what
    /// [`LoadOptions::sampling`](crate::LoadOptions::sampling) sets.
    pub fn default_options(&self) -> GenerateOptions {
        GenerateOptions { sampling: self.0.sampling.clone(), ..GenerateOptions::default() }
    }

    /// The ids of `text`, and if asked those that the model wants around it, such as a start token.
    pub fn tokenize(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let tokenizer = &self.0.tokenizer;
        let encode = if add_special_tokens { Tokenizer::encode } else { Tokenizer::encode_bare };
        Ok(self.read_text(|| encode(tokenizer, text))?.0)
    }

    /// The text of `tokens`, control tokens included.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String> {
        let vocabulary = self.0.info.vocabulary;
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(&token) => {
                Err(kiln_engine::Refusal::BadToken { field: "tokens", token, vocabulary }.into())
            }
            None => Ok(self.0.tokenizer.decode_all(tokens)),
        }
    }

    /// The bytes that a token stands for, which may be part of a character.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.0.tokenizer.token_bytes(token)
    }

    /// A token as it is shown beside its log-probability.
    pub fn token_text(&self, token: u32) -> String {
        self.0.tokenizer.token_text(token)
    }
}
