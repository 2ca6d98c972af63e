//! The chat on a terminal.

use super::Conversation;
use super::reply::{self, Interrupt};
use crate::input;
use kiln::{Part, Role};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

const HELP: &str = "\
/image FILE  sends a picture with the next message
/clear       forgets the conversation
/bye         leaves, as do /exit and Ctrl-D
/?           shows this
Ctrl-C stops a reply. Up and Down recall earlier lines.";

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
            ("/bye" | "/exit" | "/quit", "") => return Ok(()),
            ("/?" | "/help", "") => eprintln!("{HELP}"),
            ("/clear", "") => conversation.messages.retain(|message| message.role == Role::System),
            ("/image", "") => tracing::error!("/image needs a file"),
            ("/image", path) => match input::read_file(path.trim().as_ref()) {
                Ok(file) => conversation.attached.push(Part::Image(file.into())),
                Err(error) => tracing::error!("{error:#}"),
            },
            (word, "") if is_command(word) => {
                tracing::error!("there is no {word}; /? lists the commands")
            }
            _ => answer(&mut conversation, line)?,
        }
    }
}

/// A path, such as `/etc/hosts`, is a question.
fn is_command(word: &str) -> bool {
    word.strip_prefix('/').is_some_and(|name| name.chars().all(|it| it.is_ascii_alphabetic()))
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
