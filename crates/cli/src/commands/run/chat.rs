//! The chat on a terminal.

use super::Conversation;
use super::reply::{self, Interrupt};
use crate::input;
use kiln::{Part, Role};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

const HELP: &str = "\
Ctrl-C stops a reply, and Ctrl-D or /exit leaves. Up and Down recall earlier lines.
/clear forgets the conversation; /image FILE sends a picture with the next message.";

pub fn run(mut conversation: Conversation) -> anyhow::Result<()> {
    let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
    let mut editor = DefaultEditor::with_config(config)?;
    eprintln!("{HELP}");
    loop {
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        match line.trim().split_once(' ').unwrap_or((line.trim(), "")) {
            ("", _) => {}
            ("/exit" | "/quit", "") => return Ok(()),
            ("/help", "") => eprintln!("{HELP}"),
            ("/clear", "") => conversation.messages.retain(|message| message.role == Role::System),
            ("/image", path) => match input::read_file(path.trim().as_ref()) {
                Ok(file) => conversation.attached.push(Part::Image(file.into())),
                Err(error) => tracing::error!("{error:#}"),
            },
            _ => answer(&mut conversation, line)?,
        }
    }
}

/// A question that the model refuses is taken back, and the chat goes on.
fn answer(conversation: &mut Conversation, question: String) -> anyhow::Result<()> {
    conversation.ask(question);
    let Err(error) = reply::stream(conversation, Interrupt::EndsReply) else { return Ok(()) };
    conversation.messages.pop();
    match error.downcast_ref() {
        Some(kiln::Error::PromptTooLong { .. }) => tracing::error!("{error}; /clear starts afresh"),
        Some(kiln::Error::InvalidRequest { .. }) => tracing::error!("{error}"),
        _ => return Err(error),
    }
    Ok(())
}
