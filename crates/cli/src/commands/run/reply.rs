//! Streams one reply: the answer to standard output, and thinking and speed to standard error.

use super::Conversation;
use kiln::{Event, FinishReason, Message, Usage};
use std::io::{self, IsTerminal, Write};
use std::time::Instant;

/// What Ctrl-C does while the reply streams.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Interrupt {
    EndsProgram,
    EndsReply,
}

/// Adds the reply, or as much of it as came, to the conversation.
pub fn stream(conversation: &mut Conversation, interrupt: Interrupt) -> anyhow::Result<()> {
    let Conversation { model, messages, chat, options, .. } = conversation;
    let mut reply = Reply::default();
    let (start, generated_before) = (Instant::now(), model.stats().generated_tokens);
    let mut generation = model.chat(messages, chat, options)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let finish = runtime.block_on(async {
        let mut stop = std::pin::pin!(tokio::signal::ctrl_c());
        loop {
            let update = tokio::select! {
                _ = &mut stop, if interrupt == Interrupt::EndsReply => None,
                update = generation.next_update() => update,
            };
            match update.transpose()?.map(|update| update.event) {
                Some(Event::Finished(reason, _)) => return anyhow::Ok(Some(reason)),
                Some(event) => reply.show(event)?,
                None => return Ok(None),
            }
        }
    });
    drop(generation);
    reply.end_thinking();
    writeln!(io::stdout())?;
    let ending = match finish? {
        None => "; stopped",
        Some(FinishReason::Length) => "; cut short by the token limit",
        Some(_) => "",
    };
    let tokens = model.stats().generated_tokens - generated_before;
    eprintln!("{}", dim(&format!("[{}{ending}]", reply.speed(start, tokens))));
    let mut message = Message::assistant(reply.answer);
    message.reasoning = Some(reply.thinking).filter(|thinking| !thinking.is_empty());
    messages.push(message);
    Ok(())
}

#[derive(Default)]
struct Reply {
    thinking: String,
    answer: String,
    in_thinking: bool,
    usage: Usage,
    first_text: Option<Instant>,
}

impl Reply {
    fn show(&mut self, event: Event) -> io::Result<()> {
        match event {
            Event::Started(usage) => {
                self.usage = usage;
                return Ok(());
            }
            Event::Thinking(text) => {
                eprint!("{}", dim(&text));
                self.thinking += &text;
                self.in_thinking = true;
            }
            Event::Text(text) => {
                self.end_thinking();
                io::stdout().write_all(text.as_bytes())?;
                io::stdout().flush()?;
                self.answer += &text;
            }
            _ => {}
        }
        self.first_text.get_or_insert_with(Instant::now);
        Ok(())
    }

    fn end_thinking(&mut self) {
        if std::mem::take(&mut self.in_thinking) {
            eprintln!("\n");
        }
    }

    fn speed(&self, start: Instant, tokens: u64) -> String {
        let Usage { prompt_tokens, cached_tokens, .. } = self.usage;
        let first = self.first_text.unwrap_or_else(Instant::now);
        let wait = (first - start).as_secs_f64();
        let prompt =
            format!("prompt of {prompt_tokens} tokens ({cached_tokens} cached) in {wait:.2} s");
        if tokens < 2 {
            return prompt;
        }
        let rate = (tokens - 1) as f64 / first.elapsed().as_secs_f64();
        format!("{prompt}; {tokens} tokens at {rate:.1} tokens/s")
    }
}

fn dim(text: &str) -> String {
    let styled = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    if styled { format!("\x1b[2m{text}\x1b[0m") } else { text.into() }
}
