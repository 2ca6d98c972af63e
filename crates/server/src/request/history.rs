//! Gives up a part of a conversation's history, where that lets its next turn go ahead.

use kiln::{ChatOptions, Error, GenerateOptions, Generation, Message, Model, Part, Role};

use super::content::note;

/// Starts a reply, if need be without the earlier images, and if it `truncates` the oldest turns.
pub fn start_chat(
    model: &Model,
    mut messages: Vec<Message>,
    chat: &ChatOptions,
    options: &GenerateOptions,
    truncates: bool,
) -> kiln::Result<Generation> {
    let mut started = model.chat(&messages, chat, options);
    // They may be too many, or one may be damaged past its header.
    if matches!(started, Err(Error::InvalidRequest { field: "messages", .. }))
        && note_earlier_images(&mut messages)
    {
        started = model.chat(&messages, chat, options);
    }
    if truncates && matches!(started, Err(Error::PromptTooLong { .. })) {
        let context = model.info().context_length;
        let room = context - options.max_tokens.unwrap_or(usize::MAX).min(context / 4);
        let fits = |kept: &[Message]| model.chat_tokens(kept, chat).is_ok_and(|it| it.len() < room);
        started = model.chat(&truncate(&messages, fits), chat, options);
    }
    started
}

/// Returns whether there were any.
fn note_earlier_images(messages: &mut [Message]) -> bool {
    let newest =
        messages.iter().rposition(|message| matches!(message.role, Role::User | Role::Tool));
    let newest = newest.filter(|&newest| messages[newest].role == Role::User);
    let earlier = messages.iter_mut().take(newest.unwrap_or(usize::MAX));
    let images = earlier.flat_map(|it| &mut it.parts).filter(|part| matches!(part, Part::Image(_)));
    images.map(|image| *image = note("An image")).count() > 0
}

/// The longest end of a conversation that `fits`, or else the shortest. The opening instructions
/// and the user's last message always stay, and no result loses its call.
fn truncate(messages: &[Message], fits: impl Fn(&[Message]) -> bool) -> Vec<Message> {
    let instructs = |message: &&Message| matches!(message.role, Role::System | Role::Developer);
    let opening = messages.iter().take_while(instructs).count();
    let task = messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
    let from = |cut: usize| {
        let stays = |(index, _): &(usize, _)| *index < opening || *index == task || *index >= cut;
        messages
            .iter()
            .enumerate()
            .filter(stays)
            .map(|(_, message)| message.clone())
            .collect::<Vec<_>>()
    };
    let opens_turn = |&index: &usize| {
        messages[index].role == if index > task { Role::Assistant } else { Role::User }
    };
    let cuts: Vec<usize> = (opening..messages.len()).filter(opens_turn).collect();
    let first_fit = cuts.partition_point(|&cut| !fits(&from(cut)));
    from(cuts.get(first_fit).or(cuts.last()).copied().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_turns_go_and_the_instructions_and_the_task_stay() {
        let message = |name: char| match name {
            'S' => Message::system(name),
            'U' | 'V' => Message::user(name),
            'a'..='c' => Message::assistant(name),
            _ => Message::tool_result("", name),
        };
        let conversation = |names: &str| names.chars().map(message).collect::<Vec<_>>();
        for (most, kept) in [(8, "SUaVb1c2"), (7, "SVb1c2"), (5, "SVc2"), (1, "SVc2")] {
            assert_eq!(
                truncate(&conversation("SUaVb1c2"), |it| it.len() <= most),
                conversation(kept)
            );
        }
    }
}
