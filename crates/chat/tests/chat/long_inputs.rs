//! Long texts and conversations: the same tokens, in bounded memory, and no work done twice.

use std::cell::Cell;
use std::rc::Rc;

use kiln_chat::{ChatOptions, Holding, Message, Tokenizer, watched};
use serde_json::json;

use crate::models::{Model, byte_tokenizer, folder, tokenizer_in};
use crate::tokenizers::sentencepiece_json;

/// The last merges runs of one letter, so that where a run starts decides all of its tokens.
fn sources() -> [String; 3] {
    let mut runs = sentencepiece_json();
    for (id, token) in (266..).zip(["aa", "aaaa"]) {
        runs["model"]["vocab"][token] = id.into();
    }
    runs["model"]["merges"] = json!([["▁", "a"], ["a", "a"], ["aa", "aa"]]);
    [byte_tokenizer(true), sentencepiece_json().to_string(), runs.to_string()]
}

fn load(source: &str) -> Tokenizer {
    tokenizer_in(folder(&[("tokenizer.json", source.into())]).path()).unwrap()
}

/// Its result, how often it asked to go on, and the most that it said its tokens need.
fn observed<T>(work: impl FnOnce() -> T) -> (T, usize, usize) {
    let seen = Rc::new(Cell::new((0, 0)));
    let counts = seen.clone();
    let watcher = move |holding| {
        let bytes = if let Holding::Tokens(bytes) = holding { bytes } else { 0 };
        counts.set((counts.get().0 + 1, counts.get().1.max(bytes)));
        true
    };
    (watched(watcher, work), seen.get().0, seen.get().1)
}

#[test]
fn one_unbroken_line_has_the_library_s_tokens_and_is_taken_in_pieces() {
    for source in sources() {
        let (library, tokenizer): (::tokenizers::Tokenizer, _) =
            (source.parse().unwrap(), load(&source));
        for unit in ["a", "ab12fa0", "東京", " ", "=", "</s>"] {
            let text = format!("x {} y", unit.repeat(30_000 / unit.len()));
            let (tokens, _, bytes) = observed(|| tokenizer.encode(&text).unwrap());
            assert!(tokens == library.encode(text.as_str(), true).unwrap().get_ids(), "{unit}");
            assert!(bytes < 3 << 20, "{unit}: {bytes}");
        }
    }
}

#[test]
fn a_text_that_extends_a_recent_one_is_tokenized_from_where_it_differs() {
    for source in sources() {
        let (fresh, remembering) = (load(&source), load(&source));
        remembering.remember(1 << 20);
        let text: String = (0..7000).map(|line| format!("aa {line}\n")).collect();
        let (_, cold, _) = observed(|| remembering.encode(&text).unwrap());
        let longer = format!("{text}and more");
        // It asks once for each piece, and once more for each that it has to encode.
        assert_eq!(observed(|| remembering.encode(&longer).unwrap()).1, cold / 2 + 1);
        for at in [0, 6143, 6150, 6400, 6911, 6912, 13_000, text.len() - 1] {
            for other in [
                format!("{}a{}", &text[..at], &text[at + 1..14_000.max(at + 1)]),
                text[..at].into(),
            ] {
                assert!(
                    remembering.encode(&other).unwrap() == fresh.encode(&other).unwrap(),
                    "{at}"
                );
            }
        }
    }
}

/// It drops the thinking of earlier turns, and writes two kilobytes for each message.
const PADDED: &str = "{% set last = namespace(user=0) %}\
    {% for m in messages if m.role == 'user' %}{% set last.user = m.content %}{% endfor %}\
    {% for m in messages %}<|turn|>{{ m.role }}:\
    {% if m.role == 'assistant' and last.user == 'latest' and loop.last %}<think></think>{% endif %}\
    {{ m.content }}{{ ' ' * 2048 }}<|over|>{% endfor %}\
    {% if add_generation_prompt %}<|turn|>assistant:{% endif %}";

fn long_chat() -> Vec<Message> {
    let turns = (0..20).flat_map(|_| [Message::user("Q"), Message::assistant("A")]);
    let latest = [Message::user("latest"), Message::assistant("T")];
    [Message::system("S")].into_iter().chain(turns).chain(latest).collect()
}

#[test]
fn a_long_conversation_is_rendered_once_and_keeps_its_snapshots() {
    let (model, messages, options) = (Model::new(PADDED), long_chat(), ChatOptions::default());
    let (_, once, _) = observed(|| model.template.prompt_with(&messages, &options, false));
    let (prompt, with_snapshots, _) = observed(|| model.prompt(&messages, &options));
    assert!(with_snapshots < once + messages.len() / 2, "{with_snapshots} against {once}");

    let after = |&end: &usize| model.tokenizer.decode(&prompt.tokens[end..]).replace(' ', "");
    let rests: Vec<_> = prompt.snapshots.iter().map(after).collect();
    assert!(rests[0].starts_with("Qassistant:A"));
    assert_eq!(rests[1..], ["<think></think>Tassistant:", "assistant:"]);
}

#[test]
fn rendering_stops_when_it_is_told_to() {
    let (model, asked) = (Model::new(PADDED), Rc::new(Cell::new(0)));
    let count = asked.clone();
    let watcher = move |_| count.replace(count.get() + 1) < 3;
    let outcome = watched(watcher, || model.template.prompt(&long_chat(), &ChatOptions::default()));
    assert!(outcome.is_err() && asked.get() < 10, "{}", asked.get());
}
