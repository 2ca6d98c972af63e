//! Turns chats and prompts into the engine's requests.

use crate::accounting::{choice_bytes, conversation_bytes, kept_tool_bytes};
use crate::guided::Guided;
use crate::{
    ChatOptions, Error, GenerateOptions, Generation, Message, Model, OutputFormat, Part, Prompt,
    Result, Work, vision,
};
use kiln_chat::{ReplyParser, ReplyPlan};
use kiln_engine::{self as engine, ContentHash, Request};
use kiln_program::{Random, TokenId};
use kiln_runtime::Charge;
use sha2::{Digest, Sha256};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

const CHAT_MODEL: &str = "Qwen/Qwen3-0.6B";

impl Model {
    /// Starts the reply to a conversation. This blocks while it renders the prompt, decodes its
    /// images and compiles any grammar, and a request that is wrong in any way fails here.
    pub fn chat(
        &self,
        messages: &[Message],
        chat: &ChatOptions,
        options: &GenerateOptions,
    ) -> Result<Generation> {
        self.refuse_other_work()?;
        let parts = messages.iter().flat_map(|message| &message.parts);
        let texts =
            parts.filter_map(|part| if let Part::Text(text) = part { Some(&**text) } else { None });
        self.refuse_far_too_long(&texts.collect::<Vec<_>>())?;
        let vision = vision::needed_for(messages, &self.0.vision)?;
        let (rendered, reading) = self.render(messages, chat, self.0.engine.uses_snapshots())?;
        let prompt = match vision {
            Some(vision) => {
                let expanded = vision.expand(&rendered, &self.0.tokenizer)?;
                vision.prompt(expanded, self.info().context_length)?
            }
            None => engine::Prompt {
                snapshot_points: rendered.snapshots,
                ..token_ids(&rendered.tokens).into()
            },
        };
        drop((rendered.text, rendered.tokens, reading));
        self.generate(vec![(prompt, rendered.plan)], options, kept_tool_bytes(chat))
    }

    /// Starts continuing each prompt, with no chat template. It blocks and fails as
    /// [`Model::chat`] does.
    pub fn complete(
        &self,
        prompts: &[Prompt],
        format: Option<OutputFormat>,
        options: &GenerateOptions,
    ) -> Result<Generation> {
        self.refuse_other_work()?;
        let mut prepared = self.account().charge(0)?;
        let prepare = |prompt: &Prompt| {
            let tokens = match prompt {
                Prompt::Tokens(tokens) => tokens.clone(),
                Prompt::Text(text) => {
                    self.refuse_far_too_long(&[text])?;
                    self.tokenize(text, true)?
                }
            };
            prepared.resize(prepared.bytes() + size_of_val(&*tokens))?;
            let plan = ReplyPlan::completion(&self.0.tokenizer, &tokens, format.clone());
            Ok((token_ids(&tokens).into(), plan))
        };
        self.generate(prompts.iter().map(prepare).collect::<Result<_>>()?, options, 0)
    }

    /// The prompt, for [`Model::complete`], that has a code model fill a gap. Its stop tokens belong
    /// in [`GenerateOptions::stop_tokens`].
    pub fn infill_prompt(&self, infill: &crate::Infill) -> Result<crate::InfillPrompt> {
        self.refuse_far_too_long(&[&infill.prefix, &infill.suffix])?;
        let (mut prompt, _) =
            self.read_text(|| kiln_chat::infill_prompt(&self.0.tokenizer, infill))?;
        prompt.stop_tokens.retain(|&token| (token as usize) < self.info().vocabulary);
        Ok(prompt)
    }

    /// The prompt that [`Model::chat`] would give the model, however long it is.
    pub fn chat_tokens(&self, messages: &[Message], chat: &ChatOptions) -> Result<Vec<u32>> {
        self.refuse_other_work()?;
        let vision = vision::needed_for(messages, &self.0.vision)?;
        let (rendered, _reading) = self.render(messages, chat, false)?;
        let Some(vision) = vision else { return Ok(rendered.tokens) };
        let expanded = vision.expand(&rendered, &self.0.tokenizer)?;
        Ok(expanded.tokens.iter().map(|token| token.0).collect())
    }

    fn render(
        &self,
        messages: &[Message],
        chat: &ChatOptions,
        wants_snapshots: bool,
    ) -> Result<(kiln_chat::Prompt, Charge)> {
        let template = self.0.template.as_ref().map_err(Clone::clone)?;
        // Finding the snapshots takes a second copy of most things.
        let bytes = conversation_bytes(messages, chat) / 2 * (2 + usize::from(wants_snapshots));
        let _rendering = self.account().charge(bytes)?;
        self.read_text(|| template.prompt_with(messages, chat, wants_snapshots))
    }

    fn refuse_other_work(&self) -> Result<()> {
        let only = match self.info().work {
            Work::Text => return Ok(()),
            Work::Reranking if self.info().chats => return Ok(()),
            Work::Speech => "transcribes audio; use `kiln transcribe` or /v1/audio/transcriptions",
            Work::Embedding => "gives embeddings; use /v1/embeddings",
            Work::Reranking => "reranks; use /v1/rerank",
        };
        let reason = format!("{} only {only}. {CHAT_MODEL} is one that chats", self.info().family);
        Err(Error::invalid("model", reason))
    }

    /// Tokenizing megabytes takes seconds, so a huge prompt is judged by its start, and its
    /// length is an estimate.
    fn refuse_far_too_long(&self, texts: &[&str]) -> Result<()> {
        const HUGE_BYTES: usize = 1 << 20;
        const PIECE_BYTES: usize = 1 << 16;
        let total: usize = texts.iter().map(|text| text.len()).sum();
        if total < HUGE_BYTES {
            return Ok(());
        }
        let limit = self.info().context_length;
        let (mut bytes, mut tokens) = (0, 0);
        for mut text in texts.iter().copied() {
            while !text.is_empty() {
                let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
                (bytes, text) = (bytes + piece.len(), rest);
                tokens += self.tokenize(piece, false)?.len();
                // A cut between pieces may add a token or two.
                if tokens > limit + limit / 8 {
                    return Err(Error::PromptTooLong { tokens: tokens * total / bytes, limit });
                }
            }
        }
        Ok(())
    }

    fn generate(
        &self,
        prompts: Vec<(engine::Prompt, ReplyPlan)>,
        options: &GenerateOptions,
        shared_bytes: usize,
    ) -> Result<Generation> {
        check(options, prompts.len())?;
        let charge = Arc::new(self.charge_for_choices(&prompts, options, shared_bytes)?);
        let vocabulary = self.info().vocabulary;
        let mut end_tokens = token_ids(&options.stop_tokens);
        if !options.ignore_end_tokens {
            end_tokens.extend(token_ids(&self.0.end_tokens));
        }
        let (mut work, holders) = (Vec::new(), Arc::default());
        for (mut prompt, plan) in prompts {
            if self.account().is_abandoned() {
                return Err(Error::Failed("the request was cancelled".into()));
            }
            options.cache_salt.iter().for_each(|salt| add_salt(&mut prompt, salt));
            let guide = self.0.guides.guide(&plan)?;
            let starting = guide.as_ref().map_or(0, Guided::starting_bytes);
            let mut seeds =
                Random::new(options.seed.unwrap_or_else(|| RandomState::new().hash_one(0)));
            for _ in 0..options.choices {
                let guided = |guide| {
                    Guided::new(guide, (self.account(), &charge), &holders, vocabulary, starting)
                };
                let guided = guide.as_ref().map(guided).transpose()?;
                let request = Request {
                    prompt: prompt.clone(),
                    max_tokens: options.max_tokens.unwrap_or(usize::MAX),
                    min_tokens: options.min_tokens,
                    end_tokens: end_tokens.clone(),
                    sampling: options.sampling.clone(),
                    seed: seeds.bits(),
                    logprobs: options.logprobs,
                    prompt_logprobs: options.prompt_logprobs,
                    constraint: guided.map(|guided| Box::new(guided) as _),
                    ..Request::default()
                };
                work.push((request, ReplyParser::new(&plan, &options.stop)));
            }
        }
        Generation::start(&self.0.engine, work, self.backlog_bytes(), charge)
    }

    fn charge_for_choices(
        &self,
        prompts: &[(engine::Prompt, ReplyPlan)],
        options: &GenerateOptions,
        shared_bytes: usize,
    ) -> Result<Charge> {
        // A prompt that is too long is refused as that, before it is copied for each choice.
        for (prompt, _) in prompts {
            let (tokens, context) = (prompt.tokens.len(), self.info().context_length);
            if tokens > context {
                return Err(engine::Refusal::TooLong { tokens, context }.into());
            }
        }
        let each: usize = prompts.iter().map(|(prompt, _)| choice_bytes(prompt, options)).sum();
        let bytes = each.saturating_mul(options.choices);
        let charge = self
            .account()
            .charge_patiently(bytes.saturating_add(shared_bytes + self.backlog_bytes()));
        charge.map_err(|shortage| match Error::from(shortage) {
            error @ Error::TooLarge { .. } if options.prompt_logprobs.is_some() => {
                Error::invalid("logprobs", error)
            }
            error => error,
        })
    }

    /// How far the caller may fall behind before its replies pause.
    fn backlog_bytes(&self) -> usize {
        (self.account().limit() / 256).clamp(16 << 10, 1 << 20) as usize
    }
}

fn check(options: &GenerateOptions, prompts: usize) -> Result<()> {
    if prompts == 0 {
        return Err(Error::invalid("prompt", "there is none"));
    }
    if options.choices == 0 {
        return Err(Error::invalid("n", "must be at least 1"));
    }
    if options.max_tokens.is_some_and(|most| most < options.min_tokens) {
        return Err(Error::invalid("min_tokens", "must not be above max_tokens"));
    }
    Ok(())
}

/// Images too, or a cached encoding would show that another client has sent the same one.
fn add_salt(prompt: &mut engine::Prompt, salt: &str) {
    let salt: [u8; 32] = Sha256::digest(salt).into();
    prompt.salt = Some(ContentHash(salt));
    for span in &mut prompt.media {
        span.hash = ContentHash(Sha256::digest([salt, span.hash.0].concat()).into());
    }
}

fn token_ids(tokens: &[u32]) -> Vec<TokenId> {
    tokens.iter().copied().map(TokenId).collect()
}
