//! Turns chats and prompts into the engine's requests.

use crate::{
    ChatOptions, Error, GenerateOptions, Generation, Message, Model, OutputFormat, Part, Prompt,
    Result, vision,
};
use kiln_chat::{Guide, ReplyParser, ReplyPlan};
use kiln_engine::{self as engine, Constraint, Request};
use kiln_program::{Random, TokenId};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

impl Model {
    /// Starts the reply to a conversation. This blocks while it renders the prompt, decodes its
    /// images and compiles any grammar, and a request that is wrong in any way fails here.
    pub fn chat(
        &self,
        messages: &[Message],
        chat: &ChatOptions,
        options: &GenerateOptions,
    ) -> Result<Generation> {
        self.refuse_speech_model()?;
        let parts = messages.iter().flat_map(|message| &message.parts);
        let texts =
            parts.filter_map(|part| if let Part::Text(text) = part { Some(&**text) } else { None });
        self.refuse_far_too_long(&texts.collect::<Vec<_>>())?;
        let vision = vision::needed_for(messages, &self.0.vision)?;
        let rendered = self.render(messages, chat)?;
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
        self.generate(vec![(prompt, rendered.plan)], options)
    }

    /// Starts continuing each prompt, with no chat template. It blocks and fails as
    /// [`Model::chat`] does.
    pub fn complete(
        &self,
        prompts: &[Prompt],
        format: Option<OutputFormat>,
        options: &GenerateOptions,
    ) -> Result<Generation> {
        self.refuse_speech_model()?;
        let prepare = |prompt: &Prompt| {
            let tokens = match prompt {
                Prompt::Tokens(tokens) => tokens.clone(),
                Prompt::Text(text) => {
                    self.refuse_far_too_long(&[text])?;
                    self.tokenize(text, true)?
                }
            };
            let plan = ReplyPlan::completion(&self.0.tokenizer, &tokens, format.clone());
            Ok((token_ids(&tokens).into(), plan))
        };
        self.generate(prompts.iter().map(prepare).collect::<Result<_>>()?, options)
    }

    /// The prompt that [`Model::chat`] would give the model, however long it is.
    pub fn chat_tokens(&self, messages: &[Message], chat: &ChatOptions) -> Result<Vec<u32>> {
        self.refuse_speech_model()?;
        let vision = vision::needed_for(messages, &self.0.vision)?;
        let rendered = self.render(messages, chat)?;
        let Some(vision) = vision else { return Ok(rendered.tokens) };
        let expanded = vision.expand(&rendered, &self.0.tokenizer)?;
        Ok(expanded.tokens.iter().map(|token| token.0).collect())
    }

    fn render(&self, messages: &[Message], chat: &ChatOptions) -> Result<kiln_chat::Prompt> {
        Ok(self.0.template.as_ref().map_err(Clone::clone)?.prompt(messages, chat)?)
    }

    fn refuse_speech_model(&self) -> Result<()> {
        if self.info().chats {
            return Ok(());
        }
        let reason = format!(
            "{} only transcribes audio; use `kiln transcribe` or /v1/audio/transcriptions",
            self.info().family
        );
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
    ) -> Result<Generation> {
        check(options, prompts.len())?;
        let mut end_tokens = token_ids(&options.stop_tokens);
        if !options.ignore_end_tokens {
            end_tokens.extend(token_ids(&self.0.end_tokens));
        }
        let mut work = Vec::new();
        for (prompt, plan) in prompts {
            let guide = self.0.guides.guide(&plan)?;
            let mut seeds =
                Random::new(options.seed.unwrap_or_else(|| RandomState::new().hash_one(0)));
            for _ in 0..options.choices {
                let request = Request {
                    prompt: prompt.clone(),
                    max_tokens: options.max_tokens.unwrap_or(usize::MAX),
                    min_tokens: options.min_tokens,
                    end_tokens: end_tokens.clone(),
                    sampling: options.sampling.clone(),
                    seed: seeds.bits(),
                    logprobs: options.logprobs,
                    prompt_logprobs: options.prompt_logprobs,
                    constraint: guide.clone().map(|guide| Box::new(Guided(guide)) as _),
                    ..Request::default()
                };
                work.push((request, ReplyParser::new(&plan, &options.stop)));
            }
        }
        Generation::start(&self.0.engine, work)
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

fn token_ids(tokens: &[u32]) -> Vec<TokenId> {
    tokens.iter().copied().map(TokenId).collect()
}

struct Guided(Guide);

impl Constraint for Guided {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        Ok(self.0.mask().map_err(|error| error.to_string())?.map(Arc::from))
    }

    fn accept(&mut self, token: TokenId) -> Result<engine::Progress, String> {
        self.0.accept(token.0).map_err(|error| error.to_string())?;
        Ok(if self.0.is_finished() { engine::Progress::Complete } else { engine::Progress::Open })
    }
}
