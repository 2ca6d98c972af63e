//! Finds how much of a prompt later prompts will repeat, by rendering what they might be.

use super::{Rendering, Variant};
use crate::template::jinja::Inputs;
use crate::{Message, Role};

impl Variant {
    /// [`Variant::stable_lengths`], from the latest turn alone if most of the conversation is older.
    pub(super) fn snapshot_lengths(&self, rendering: &Rendering) -> [usize; 3] {
        self.lengths_by_latest_turn(rendering).unwrap_or_else(|| self.stable_lengths(rendering))
    }

    fn lengths_by_latest_turn(&self, rendering: &Rendering) -> Option<[usize; 3]> {
        let Rendering { messages, inputs, text } = rendering;
        let instructions = messages.iter().take_while(|each| each.role == Role::System).count();
        let turn = messages.iter().rposition(|each| each.role == Role::User)?;
        // The short conversation is rendered three times, in place of twice for the whole.
        if turn - instructions < instructions + messages.len() - turn {
            return None;
        }
        let inputs = Inputs {
            messages: [&inputs.messages[..instructions], &inputs.messages[turn..]].concat(),
            tools: inputs.tools.clone(),
            variables: inputs.variables.clone(),
            generation_prompt: inputs.generation_prompt,
        };
        let messages = [&messages[..instructions], &messages[turn..]].concat();
        let short = Rendering { text: self.jinja.render(&inputs).ok()?, messages, inputs };
        let [start, this_turn, next_turn] = self.stable_lengths(&short);
        let from_the_end = |length: usize| {
            let rest = &short.text.as_bytes()[length..];
            text.as_bytes().ends_with(rest).then(|| text.len() - rest.len())
        };
        let start = start.min(shared_bytes(text, &short.text));
        Some([start, from_the_end(this_turn)?, from_the_end(next_turn)?])
    }

    /// How many bytes of the prompt are kept by another conversation with these instructions and
    /// tools, by the next step of this turn, and by the next turn, for which a template may
    /// rewrite this one.
    fn stable_lengths(&self, rendering: &Rendering) -> [usize; 3] {
        let Rendering { messages, inputs, text } = rendering;
        let shared = |kept: usize, added: &[Message]| {
            let messages = [&inputs.messages[..kept], &self.values(added)].concat();
            let (tools, variables) = (inputs.tools.clone(), inputs.variables.clone());
            let other = Inputs { messages, tools, variables, generation_prompt: false };
            let other = self.jinja.render(&other).unwrap_or_default();
            shared_bytes(text, &other)
        };
        // A character that no real message starts with.
        let unlike = "\u{fdd2}";
        let next_turn = [Message::assistant(unlike), Message::user(unlike)];
        let instructions = messages.iter().take_while(|each| each.role == Role::System).count();
        let this_turn = shared(messages.len(), &[]);
        [
            shared(instructions, &next_turn[1..]),
            this_turn,
            shared(messages.len(), &next_turn).min(this_turn),
        ]
    }
}

fn shared_bytes(left: &str, right: &str) -> usize {
    left.bytes().zip(right.bytes()).take_while(|(left, right)| left == right).count()
}
