//! Loading, encoding and incremental decoding.

use kiln_chat::{Detokenizer, Message, Tokenizer};
use serde_json::{Value, json};

use crate::models::{added_token, byte_tokenizer, byte_vocabulary, bytes, folder, numbered};

const BYTE: u32 = 3;
const SPACE: u32 = 259;
const A: u32 = 260;
const SPACE_A: u32 = 261;

fn load(files: &[(&str, String)]) -> Tokenizer {
    crate::models::tokenizer_in(folder(files).path()).unwrap()
}

/// In the style of Llama 2: a space before the text, bytes as a fallback, and BOS.
pub fn sentencepiece_json() -> Value {
    let special = ["<unk>", "<s>", "</s>"];
    let fallback = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let pieces = ["▁", "a", "▁a", "<", "s", ">", "<s"].map(String::from);
    let vocabulary = numbered(special.map(String::from).into_iter().chain(fallback).chain(pieces));
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let framed = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, text]);
    json!({
        "added_tokens": (0..3).map(|id| added_token(id, special[id], true)).collect::<Value>(),
        "normalizer": {"type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
        "post_processor": {"type": "TemplateProcessing", "single": framed, "pair": framed,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}},
        "decoder": {"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"},
            {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        "model": {"type": "BPE", "vocab": vocabulary, "byte_fallback": true,
            "merges": [["▁", "a"], ["<", "s"], ["<s", ">"]]},
    })
}

fn sentencepiece() -> Tokenizer {
    load(&[("tokenizer.json", sentencepiece_json().to_string())])
}

fn byte_level() -> Tokenizer {
    load(&[("tokenizer.json", byte_tokenizer(true))])
}

#[test]
fn sentencepiece_adds_bos_and_a_space_and_falls_back_to_bytes() {
    let tokenizer = sentencepiece();
    let tokens = [1, SPACE_A, A, SPACE, BYTE + 0xc3, BYTE + 0xa9];
    assert_eq!(tokenizer.encode("aa é").unwrap(), tokens);
    assert_eq!(tokenizer.encode_bare("aa é").unwrap(), tokens[1..]);
    assert_eq!(tokenizer.decode(&tokens), "aa é");
    assert_eq!(tokenizer.token_bytes(SPACE_A), b" a");
    assert_eq!(tokenizer.token_text(BYTE + 0xc3), "\u{fffd}");
}

#[test]
fn streamed_text_is_whole_characters_and_equals_the_library_s() {
    let text = "  a\u{0}\u{7f}\u{a0}\u{ad} 東京 🦀 a\n";
    for source in [byte_tokenizer(true), sentencepiece_json().to_string()] {
        let library: ::tokenizers::Tokenizer = source.parse().unwrap();
        let tokenizer = load(&[("tokenizer.json", source)]);
        let tokens = tokenizer.encode(text).unwrap();
        let mut detokenizer = Detokenizer::new(&tokenizer);
        let streamed: String = tokens.iter().map(|&token| detokenizer.push(token)).collect();
        assert_eq!(streamed, text);
        assert_eq!(streamed, library.decode(&tokens, true).unwrap());
    }
}

#[test]
fn a_continuation_keeps_its_space_and_finishes_the_prompt_s_character() {
    let tokenizer = sentencepiece();
    assert_eq!(Detokenizer::after(&tokenizer, &[1, SPACE_A]).push(SPACE_A), " a");
    assert_eq!(Detokenizer::after(&tokenizer, &[1]).push(SPACE_A), "a");
    assert_eq!(Detokenizer::after(&tokenizer, &[A, BYTE + 0xc3]).push(BYTE + 0xa9), "é");
}

#[test]
fn broken_characters_are_replaced_and_unknown_ids_are_nothing() {
    let tokenizer = byte_level();
    assert_eq!(
        tokenizer.decode(&[0xe6, 0x9d, 97, 0xff, 9_999, 98, 0xe6]),
        "\u{fffd}a\u{fffd}b\u{fffd}"
    );
    let tokens = tokenizer.encode("<think>x</s>").unwrap();
    assert_eq!(tokenizer.decode(&tokens), "<think>x");
    assert_eq!(tokenizer.decode_all(&tokens), "<think>x</s>");
}

#[test]
fn long_text_has_the_tokens_that_it_has_in_one_piece() {
    let text = "aa a  ab\"} é<s>a </s> a,a\n".repeat(2_000);
    for source in [byte_tokenizer(true), sentencepiece_json().to_string()] {
        let library: ::tokenizers::Tokenizer = source.parse().unwrap();
        let tokens = load(&[("tokenizer.json", source)]).encode(&text).unwrap();
        assert!(tokens == library.encode(text.as_str(), true).unwrap().get_ids());
    }
}

#[test]
fn a_vocabulary_and_merges_are_enough() {
    let config = json!({"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": true,
        "bos_token": {"content": "<go>"}, "added_tokens_decoder": {"260": added_token(260, "<go>", true)}});
    let tokenizer = load(&[
        ("vocab.json", Value::from(byte_vocabulary()).to_string()),
        ("merges.txt", "#version: 0.2\na b\n".into()),
        ("tokenizer_config.json", config.to_string()),
    ]);
    let expected = [&[260, 259][..], &bytes("é")].concat();
    assert_eq!(tokenizer.encode("abe\u{301}").unwrap(), expected);
}

#[test]
fn a_byte_order_mark_is_no_part_of_a_file() {
    let marked = |text: &str| format!("\u{feff}{text}");
    let folder = folder(&[
        ("tokenizer.json", marked(&byte_tokenizer(true))),
        ("tokenizer_config.json", marked("{}")),
        ("chat_template.jinja", marked("{{ messages[0].content }}")),
    ]);
    let tokenizer = crate::models::tokenizer_in(folder.path()).unwrap();
    let template = crate::models::template_in(folder.path(), &tokenizer).unwrap();
    let prompt = template.prompt(&[Message::user("Hi")], &Default::default()).unwrap();
    assert_eq!(prompt.tokens, bytes("Hi"));
}

#[test]
fn a_missing_damaged_or_unknown_tokenizer_is_named() {
    let mut word_piece = sentencepiece_json();
    word_piece["decoder"] = json!({"type": "WordPiece", "prefix": "@@", "cleanup": true});
    let cases = [
        ("other", String::new(), "tokenizer.json is missing"),
        ("tokenizer.json", "{\"model\": ".into(), "tokenizer.json: EOF"),
        ("tokenizer_config.json", "[".into(), "tokenizer_config.json is not"),
        ("tokenizer.json", word_piece.to_string(), "WordPiece"),
    ];
    for (name, text, expected) in cases {
        let error =
            crate::models::tokenizer_in(folder(&[(name, text)]).path()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
