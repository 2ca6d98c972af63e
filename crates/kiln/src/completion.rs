//! A generation as a stream, and as whole replies.

use crate::{Error, Event, FinishReason, Generation, Result, ScoredToken, Update, Usage};
use futures_util::{Stream, stream};

/// All of one choice's reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The answer.
    pub text: String,
    /// What the model thought before it.
    pub thinking: String,
    /// The calls that are whole. One that was cut short is left out.
    pub tool_calls: Vec<CompletedCall>,
    /// Each new token, if logprobs were asked for.
    pub logprobs: Vec<ScoredToken>,
    /// Each token of the prompt, if those were.
    pub prompt_logprobs: Vec<ScoredToken>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// Its tokens.
    pub usage: Usage,
}

/// A call of a tool that the model made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompletedCall {
    /// The tool.
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

impl Generation {
    /// The updates as a [`Stream`], for any executor. A generation is not one itself, since `next`
    /// and `map` would then be ambiguous wherever `StreamExt` is in scope.
    pub fn into_stream(self) -> impl Stream<Item = Result<Update>> + Send + Unpin {
        Box::pin(stream::unfold(self, async |mut rest| Some((rest.next_update().await?, rest))))
    }

    /// Blocks until every choice has finished, and returns them in order.
    ///
    /// ```no_run
    /// # use kiln::{ChatOptions, LoadOptions, Message, Model};
    /// # let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct", &LoadOptions::default())?;
    /// let messages = [Message::user("What is the capital of France?")];
    /// let reply = model.chat(&messages, &ChatOptions::default(), &model.default_options())?;
    /// println!("{}", reply.finish()?[0].text);
    /// # Ok::<(), kiln::Error>(())
    /// ```
    pub fn finish(self) -> Result<Vec<Completion>> {
        pollster::block_on(self.finish_async())
    }

    /// As [`Generation::finish`], for any executor.
    pub async fn finish_async(mut self) -> Result<Vec<Completion>> {
        let mut choices: Vec<(Completion, Option<CompletedCall>)> = Vec::new();
        while let Some(Update { choice, event }) = self.next_update().await.transpose()? {
            choices.resize_with(choices.len().max(choice + 1), || (Completion::empty(), None));
            let (completion, open_call) = &mut choices[choice];
            completion.take(event, open_call);
        }
        if choices.is_empty() {
            return Err(Error::Failed("this generation has already ended".into()));
        }
        Ok(choices.into_iter().map(|(completion, _)| completion).collect())
    }
}

impl Completion {
    fn empty() -> Self {
        Self {
            text: String::new(),
            thinking: String::new(),
            tool_calls: Vec::new(),
            logprobs: Vec::new(),
            prompt_logprobs: Vec::new(),
            finish_reason: FinishReason::EndOfTurn,
            usage: Usage::default(),
        }
    }

    fn take(&mut self, event: Event, open_call: &mut Option<CompletedCall>) {
        match event {
            Event::Text(text) => self.text += &text,
            Event::Thinking(text) => self.thinking += &text,
            Event::Logprobs(token) => self.logprobs.push(token),
            Event::PromptLogprobs(tokens) => self.prompt_logprobs = tokens,
            Event::ToolCallStart(name) => {
                *open_call = Some(CompletedCall { name, arguments: String::new() });
            }
            Event::ToolCallArguments(text) => {
                open_call.iter_mut().for_each(|call| call.arguments += &text)
            }
            Event::ToolCallEnd => self.tool_calls.extend(open_call.take()),
            Event::Finished(reason, usage) => (self.finish_reason, self.usage) = (reason, usage),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_joined_and_a_call_that_was_cut_short_is_left_out() {
        let (mut completion, mut open_call) = (Completion::empty(), None);
        for event in [
            Event::Thinking("hm".into()),
            Event::Text("a".into()),
            Event::Text("b".into()),
            Event::ToolCallStart("read".into()),
            Event::ToolCallArguments("{".into()),
            Event::ToolCallArguments("}".into()),
            Event::ToolCallEnd,
            Event::ToolCallStart("write".into()),
            Event::Finished(FinishReason::Length, Usage::default()),
        ] {
            completion.take(event, &mut open_call);
        }
        let read = CompletedCall { name: "read".into(), arguments: "{}".into() };
        assert_eq!((&*completion.thinking, &*completion.text), ("hm", "ab"));
        assert_eq!(
            (completion.tool_calls, completion.finish_reason),
            (vec![read], FinishReason::Length)
        );
    }
}
