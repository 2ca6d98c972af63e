//! The one request that every API maps onto, and the loop that turns its events into a reply.

use std::sync::Arc;

use axum::response::Response;
use futures_util::stream;
use kiln::{
    ChatOptions, Event, FinishReason, GenerateOptions, Generation, Message, OutputFormat, Prompt,
    Update, Usage,
};
use tokio::time::{Instant, timeout_at};

use crate::blocking::blocking;
use crate::body::Parsed;
use crate::cache_miss::Outline;
use crate::error::{ApiError, Result};
use crate::exchange::Exchange;
use crate::json::Object;
use crate::memory::Kept;
use crate::request::{Reader, start_chat};
use crate::served::Served;
use crate::sse::{self, Frames};

pub enum Input {
    Chat(Vec<Message>, ChatOptions),
    Prompts(Vec<Prompt>, Option<OutputFormat>),
}

pub struct Job {
    pub input: Input,
    pub options: GenerateOptions,
    pub reply: Box<dyn Reply>,
}

/// Writes a generation's events in one API's form. `stream` is where the frames go if the client
/// asked for a stream; otherwise everything is kept for [`Reply::whole`].
pub trait Reply: Send {
    fn begin(&mut self, _stream: &mut Frames) {}

    fn event(&mut self, choice: usize, event: Event, stream: Option<&mut Frames>);

    /// Whether the client gets a stream if it does not say.
    fn streams_by_default(&self) -> bool {
        false
    }

    /// Whether the API's own rules have ended the reply, so that generation can stop.
    fn is_over(&self) -> bool {
        false
    }

    /// The model's first token came then, whenever it gave an event.
    fn first_token(&mut self, _at: std::time::Instant) {}

    fn keep_alive(&mut self, stream: &mut Frames) {
        stream.keep_alive();
    }

    fn end(&mut self, usage: Usage, stream: &mut Frames);

    /// Ends a stream that has already been answered with 200.
    fn fail(&mut self, error: &ApiError, stream: &mut Frames) {
        stream.data(&error.openai_body());
        stream.done();
    }

    fn whole(self: Box<Self>, usage: Usage) -> Response;
}

/// Reads one API's request.
pub type ReadJob = fn(&mut Reader, &Object) -> Result<Job>;

pub async fn respond(
    mut served: Served,
    body: Parsed,
    read: ReadJob,
    exchange: Arc<Exchange>,
) -> Result<Response> {
    served.model = served.model.charged_to(body.account.clone());
    let run = body.read(move |request| Run::start(served, request, read, exchange)).await?;
    if run.streams { Ok(run.stream()) } else { run.whole().await }
}

/// A job that the engine has accepted. Dropping it cancels the work.
struct Run {
    generation: Generation,
    reply: Box<dyn Reply>,
    streams: bool,
    shows_stop_string: bool,
    /// Of each prompt.
    choices: usize,
    usage: Usage,
    /// Of the latest choice to finish. The log says "cancelled" until all have.
    ending: Option<&'static str>,
    /// Of a conversation, until the engine has begun on it.
    outline: Option<Outline>,
    exchange: Arc<Exchange>,
    kept: Kept,
    served: Served,
}

impl Run {
    fn start(
        served: Served,
        request: &Object,
        read: ReadJob,
        exchange: Arc<Exchange>,
    ) -> Result<Self> {
        let mut reader = Reader::new(&served);
        let streams = request.optional("stream")?;
        let shows_stop_string = request.or_default("include_stop_str_in_output")?;
        let Job { input, options, reply } = read(&mut reader, request)?;
        let streams = streams.unwrap_or(reply.streams_by_default());
        let kept = Kept::new(served.model.account(), streams)?;
        let outline = match &input {
            Input::Chat(messages, chat) => Some(Outline::new(&served.name, messages, chat)),
            _ => None,
        };
        let generation = submit(&reader, input, &options)?;
        exchange.record().ending = Some("cancelled");
        let (choices, usage) = (options.choices, Usage::default());
        Ok(Self {
            generation,
            reply,
            streams,
            shows_stop_string,
            choices,
            usage,
            ending: None,
            outline,
            exchange,
            served,
            kept,
        })
    }

    async fn whole(mut self) -> Result<Response> {
        while let Some(update) = self.next().await? {
            self.write(update, None).await?;
        }
        let Self { reply, usage, kept, .. } = self;
        kept.until_sent(blocking(move || Ok(reply.whole(usage))).await?).await
    }

    fn stream(mut self) -> Response {
        let mut opening = Frames::default();
        self.reply.begin(&mut opening);
        sse::response(stream::unfold(Some((self, opening)), |state| async {
            let (mut run, mut frames) = state?;
            let goes_on = run.fill(&mut frames).await.unwrap_or_else(|error| {
                run.reply.fail(&error, &mut frames);
                false
            });
            Some((frames, goes_on.then(|| (run, Frames::default()))))
        }))
    }

    /// Waits until there is something to send. Returns whether more will follow.
    async fn fill(&mut self, frames: &mut Frames) -> Result<bool> {
        let deadline = Instant::now() + sse::KEEP_ALIVE;
        while frames.is_empty() {
            match timeout_at(deadline, self.next()).await {
                Err(_silence) => self.reply.keep_alive(frames),
                Ok(Ok(Some(update))) => self.write(update, Some(frames)).await?,
                Ok(Ok(None)) => {
                    self.reply.end(self.usage, frames);
                    return Ok(false);
                }
                Ok(Err(error)) => return Err(error),
            }
        }
        Ok(true)
    }

    async fn next(&mut self) -> Result<Option<Update>> {
        // Events that are always ready would keep other connections from this thread.
        tokio::task::coop::consume_budget().await;
        let update = self.generation.next_update().await.transpose();
        let update = update.inspect_err(|_| self.exchange.record().ending = Some("failed"))?;
        if update.is_none() {
            self.exchange.record().ending = self.ending;
        }
        Ok(update)
    }

    async fn write(&mut self, update: Update, mut stream: Option<&mut Frames>) -> Result<()> {
        self.kept.add(&update.event, self.streams).await?;
        self.note(update.choice, &update.event);
        if self.shows_stop_string
            && let Event::Finished(FinishReason::StopString(stop), _) = &update.event
        {
            self.reply.event(update.choice, Event::Text(stop.clone()), stream.as_deref_mut());
        }
        self.reply.event(update.choice, update.event, stream);
        if self.reply.is_over() {
            self.generation.stop();
        }
        Ok(())
    }

    fn note(&mut self, choice: usize, event: &Event) {
        let (mut record, now) = (self.exchange.record(), self.exchange.elapsed());
        if let Event::Started(usage) = event {
            record.admitted.get_or_insert(now);
            // A prompt counts once, however many choices it has.
            if choice.is_multiple_of(self.choices) {
                self.usage.prompt_tokens += usage.prompt_tokens;
                self.usage.cached_tokens += usage.cached_tokens;
            }
            if let Some(outline) = self.outline.take() {
                record.cache_miss = self.served.conversations.prompts.explain(outline, *usage);
            }
        } else if let (None, Some(at)) = (record.first_token, self.generation.first_token_at()) {
            record.first_token = Some(now.saturating_sub(at.elapsed()));
            self.reply.first_token(at);
        }
        if let Event::Finished(reason, usage) = event {
            self.usage.output_tokens += usage.output_tokens;
            self.usage.thinking_tokens += usage.thinking_tokens;
            self.ending = Some(crate::wire::finish_reason(reason));
        }
        record.usage = Some(self.usage);
    }
}

fn submit(reader: &Reader, input: Input, options: &GenerateOptions) -> Result<Generation> {
    let model = &reader.served.model;
    match input {
        Input::Chat(messages, chat) => {
            start_chat(model, messages, &chat, options, reader.truncates)
        }
        Input::Prompts(prompts, format) => model.complete(&prompts, format, options),
    }
    .map_err(|error| reader.spellings.explain(error))
}
