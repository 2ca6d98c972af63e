//! A loaded model: its engine and its text side.

use crate::load;
use crate::vision::{self, Vision};
use crate::{
    GenerateOptions, Host, LoadError, LoadOptions, LoadPlan, MemoryPlan, Progress, Result,
    Sampling, Speculation, Stats,
};
use kiln_chat::{ChatTemplate, Guides, Tokenizer};
use kiln_engine::{DiskModel, Engine};
use kiln_models::Model as Built;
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
    info: ModelInfo,
    plan: MemoryPlan,
    sampling: Sampling,
    pub host: Host,
    pub engine: Engine,
    pub disk: Option<DiskModel>,
    pub tokenizer: Tokenizer,
    /// A missing or broken template fails only chats.
    pub template: kiln_chat::Result<ChatTemplate>,
    pub guides: Guides,
    pub end_tokens: Vec<u32>,
    pub transcriber: Option<Transcriber>,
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
}

impl Model {
    /// Loads a folder, or a hub name (`owner/name`, optionally with `@revision`), which is
    /// downloaded if Hugging Face's cache lacks it. This is short for [`Host::load`] on
    /// [`Host::for_one_model`].
    pub fn load(name: &str, options: &LoadOptions) -> Result<Self> {
        Self::load_with_progress(name, options, &|_| {})
    }

    /// As [`Model::load`], calling `progress` as the work advances.
    pub fn load_with_progress(
        name: &str,
        options: &LoadOptions,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Self> {
        Ok(Host::for_one_model(options)?.load_with_progress(name, options, progress)?)
    }

    pub(crate) fn start(
        host: &Host,
        LoadPlan { name, package, draft, disk, mut blueprint, plan }: LoadPlan,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Self, LoadError> {
        let runtime = host.runtime();
        // A tokenizer takes memory too, so it is read only once there is room.
        let mut reserved = blueprint.reserve(runtime, plan)?;
        let tokenizer = load::tokenizer(&package, progress)?;
        let template = (package.templates().map_err(Into::into))
            .and_then(|templates| ChatTemplate::new(&templates, &tokenizer));
        if let (Speculation::Model(name), Some(draft)) = (&blueprint.options.speculation, &draft) {
            load::check_draft(name, draft, &tokenizer)?;
        }
        let tower = blueprint.built.vision.as_ref();
        if tower.is_ok_and(|tower| !vision::places_images(template.as_ref().ok(), tower)) {
            let text_only = LoadOptions { text_only: true, ..blueprint.options.clone() };
            let built = load::build(&package, &text_only)?;
            blueprint.built = Built { vision: Err(NoTower::Placeholder), ..built };
            drop(reserved);
            reserved = blueprint.reserve(runtime, blueprint.plan(runtime, runtime.loaded())?)?;
        }
        let sampling = load::default_sampling(package.generation(), &blueprint.options)?;
        let shares = disk.each_ref().map(|keyed| Some(keyed.as_ref()?.share.clone()));
        let (engine, started) = blueprint.start(runtime, reserved, &shares, progress)?;
        disk.iter().flatten().try_for_each(|keyed| keyed.check_unchanged())?;

        let (built, plan) = (&blueprint.built, MemoryPlan::from(&started));
        let vocabulary = built.network.vocabulary();
        let mut end_tokens: Vec<_> = package.generation().end_tokens.iter().map(|t| t.0).collect();
        end_tokens.extend(tokenizer.end_token());
        end_tokens.extend(template.iter().flat_map(ChatTemplate::end_tokens));
        end_tokens.retain(|&token| (token as usize) < vocabulary);
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let info = ModelInfo {
            name,
            family: built.family.into(),
            device: started.processor.device.description(),
            fallbacks: started.processor.fallbacks(),
            context_length: plan.context_length,
            vocabulary,
            chats: built.speech.is_none(),
            takes_images: built.vision.is_ok(),
            transcribes: built.speech.is_some(),
        };
        tokenizer.remember(2 * plan.context_length);
        let guides = Guides::new(&tokenizer, vocabulary, &end_tokens);
        let vision = Vision::new(built, plan.breakdown.ceiling.bytes - plan.breakdown.beside_bytes);
        let transcriber =
            Transcriber::new(built, &package, &tokenizer, plan.context_length, plan.sequences)
                .map_err(LoadError::unreadable)?;
        let loaded = Loaded {
            info,
            plan,
            sampling,
            host: host.clone(),
            engine,
            disk: shares[0].clone(),
            tokenizer,
            template,
            guides,
            end_tokens,
            transcriber,
            vision,
        };
        Ok(Self(Arc::new(loaded), Account::default()))
    }

    /// What was loaded, and what it can do.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// The host that it runs on.
    pub fn host(&self) -> &Host {
        &self.0.host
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

    /// Fails, with the cause, once the model can no longer generate.
    pub fn health(&self) -> Result<()> {
        Ok(self.0.engine.health()?)
    }

    /// Frees the model's memory now, for every clone. Unfinished and later requests fail.
    pub fn shut_down(&self) {
        self.0.engine.shutdown();
    }

    /// One reply, sampled as the model's `generation_config.json` recommends, but for what
    /// [`LoadOptions::sampling`] sets.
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
