//! Calls that a model gets slightly wrong, and text that only looks like one.

use kiln_chat::{ChatOptions, Tool};
use serde_json::{Value, json};

use crate::guides::Guided;
use crate::models::{Model, Reply, options, syntax_template, with_tools};
use crate::tool_calls::{expected_calls, samples};

fn with_files() -> ChatOptions {
    let string = json!({"type": "string"});
    let write = json!({"properties": {"file": string, "body": string, "mode": {"type": "integer"}},
                       "required": ["file", "body"]});
    options(|options| options.tools = vec![Tool::new("write", "", write)])
}

fn writing(body: &str) -> Vec<(String, Value)> {
    vec![("write".into(), json!({"file": "n.md", "body": body}))]
}

const XML: &str = "<tool_call>\n<function=write>\n<parameter=file>\nn.md\n</parameter>\n\
    <parameter=body>\nhi\n</parameter>\n</function>\n</tool_call>";
const GLM: &str = "<tool_call>write<arg_key>file</arg_key><arg_value>n.md</arg_value>\
    <arg_key>body</arg_key><arg_value>hi</arg_value></tool_call>";
const JSON: &str = r#"{"name": "write", "arguments": {"file": "n.md", "body": "hi"}}"#;

fn assert_reply(template: &str, text: &str, expected: &Reply) {
    let model = Model::new(template);
    assert_eq!(model.parse(&with_files(), text), *expected, "{text}");
}

#[test]
fn a_call_with_a_slip_is_recovered_and_no_grammar_bars_it() {
    let cases = [
        ("xml", XML.replace("<tool_call>\n", "")),
        ("xml", XML.replace("<tool_call>\n", "").replace("\n</tool_call>", "")),
        ("xml", XML.replace("n.md\n</parameter>", "n.md")),
        ("xml", XML.replace("hi\n</parameter>", "hi")),
        ("xml", XML.replace("\n</function>", "")),
        ("xml", XML.replace("\n</parameter>", "</parameter>")),
        ("xml", XML.replace("</function>", "</function>\n</function>\n</invocation>")),
        ("xml", format!("<tool_call>{JSON}</tool_call>")),
        ("xml", JSON.into()),
        ("hermes", JSON.into()),
        ("hermes", format!("{JSON}\n</tool_call>")),
        ("hermes", format!("<tool_call>\n<tool_call>{JSON}")),
        ("hermes", format!("```json\n{JSON}\n```\n")),
        ("hermes", XML.into()),
        ("glm", GLM.replace("<tool_call>", "")),
        ("gemma", "<|tool_call>call:write{body:<|\"|>hi<|\"|>,file='n.md'}<tool_call|>".into()),
        ("gemma", "<|tool_call>call:fs:tools:write{file: 'n.md', \"body\": \"hi\"}".into()),
        ("gemma", "<|tool_call>call:write(file=\"n.md\", body=<|\"|>hi<|\"|>)<tool_call|>".into()),
        ("gemma", "call:write{body:<|\"|>hi<|\"|>,file:<|\"|>n.md<|\"|>}<tool_call|>".into()),
        ("mistral", r#"write[ARGS]{"file": "n.md", "body": "hi"}"#.into()),
        ("mistral list", format!("[{JSON}]")),
        ("python", "[write(file='n.md', body='hi')]".into()),
    ];
    for (syntax, text) in cases {
        let template = syntax_template(syntax);
        assert_reply(&template, &text, &Reply { calls: writing("hi"), ..Reply::default() });
        assert!(Guided::new(&Model::new(&template), &with_files()).allows(&text), "{text}");
    }
    let spoken = format!("I will.\n\n{}", XML.replace("<tool_call>\n", ""));
    let expected = Reply { calls: writing("hi"), ..Reply::of("", "I will.") };
    assert_reply(&syntax_template("xml"), &spoken, &expected);
    // Here a grammar would have had the model close the value.
    let bare_xml = XML.replace("\n</parameter>", "").replace("\n</function>", "");
    for (syntax, text) in [("xml", bare_xml), ("glm", GLM.replace("</arg_value>", ""))] {
        assert_reply(
            &syntax_template(syntax),
            &text,
            &Reply { calls: writing("hi"), ..Reply::default() },
        );
    }
}

#[test]
fn a_value_keeps_the_tags_that_are_its_text() {
    let long = "A line of the notes.\n".repeat(30);
    let bodies = [
        "<parameter>7</parameter>\n<end/>",
        "<parameter name=\"a\">\n7\n</parameter>\n</function>\nEnd",
        "Close it with </parameter> or </function>, after <think>.",
        "<function>\n</function>\nmore",
        "\n\n indented \n",
        XML,
        &long,
    ];
    for body in bodies {
        let (template, text) =
            (syntax_template("xml"), XML.replace("\nhi\n", &format!("\n{body}\n")));
        assert_reply(&template, &text, &Reply { calls: writing(body), ..Reply::default() });
        assert!(Guided::new(&Model::new(&template), &with_files()).allows(&text), "{text}");
    }
    let long = long.trim_end();
    let unclosed = XML.replace("hi\n</parameter>", long);
    assert_reply(
        &syntax_template("xml"),
        &unclosed,
        &Reply { calls: writing(long), ..Reply::default() },
    );
}

#[test]
fn a_call_that_ends_unclosed_thinking_is_a_call_unless_the_limit_ended_it() {
    let template = format!("{}<think>", syntax_template("xml"));
    let text = format!("A draft: {XML} is wrong.\n\n{XML}\n");
    let thinking = format!("A draft: {XML} is wrong.");
    assert_reply(&template, &text, &Reply { calls: writing("hi"), ..Reply::of(&thinking, "") });
    assert_reply(&template, &format!("{XML}</think>No."), &Reply::of(XML, "No."));
    let model = Model::new(&template);
    assert_eq!(
        Reply::cut_short(&model.plan(&with_files()), &model.encode(&text)),
        Reply::of(&text, "")
    );
}

#[test]
fn text_that_quotes_or_discusses_a_call_stays_text() {
    let cases = [
        ("xml", format!("Like this:\n```xml\n{XML}\n```")),
        ("xml", "A call starts with <function=write> and ends with </function>.".into()),
        ("xml", XML.replace("<tool_call>\n", "").replace("write", "other")),
        ("xml", XML.replace("<tool_call>\n", "").replace("</tool_call>", "is how it looks.")),
        ("hermes", format!("Write `<tool_call>{JSON}</tool_call>`")),
        ("hermes", format!("> <tool_call>{JSON}</tool_call>")),
        ("hermes", format!("For example:\n{JSON}")),
        ("hermes", format!("For example:\n```json\n{JSON}\n```")),
        ("hermes", format!("{JSON} is what I would send.")),
        ("hermes", JSON.replace("write", "other")),
        ("hermes", r#"{"name": "write"}"#.into()),
        ("gemma", "call: me\n\n  later ".into()),
    ];
    for (syntax, text) in cases {
        assert_reply(&syntax_template(syntax), &text, &Reply::of("", &text));
    }
    let unclosed_fence = Reply { calls: writing("hi"), ..Reply::of("", "```\nx") };
    assert_reply(&syntax_template("xml"), &format!("```\nx\n{XML}"), &unclosed_fence);
}

#[test]
fn a_strict_tool_is_called_only_where_a_grammar_holds_the_call() {
    let mut options = with_files();
    options.tools[0].strict = true;
    let model = Model::new(&syntax_template("hermes"));
    assert_eq!(model.parse(&options, XML), Reply::of("", XML));
    assert_eq!(model.parse(&options, JSON).calls, writing("hi"));
    assert!(!Guided::new(&model, &options).allows(&JSON.replace("\"hi\"", "1")));
}

/// A text cut into its tags, at the odd places, and what lies between them.
fn pieces(text: &str) -> Vec<&str> {
    let (mut pieces, mut start, mut from) = (Vec::new(), 0, 0);
    while let Some(at) = text[from..].find(['<', '[']).map(|at| from + at) {
        let closing = if text[at..].starts_with('<') { '>' } else { ']' };
        let end = text[at..].find(closing).map_or(text.len(), |end| at + end + 1);
        let is_marker = closing == '>' || text[at + 1..].starts_with(char::is_uppercase);
        from = at + 1;
        if is_marker && &text[at..end] != "<b>" {
            pieces.extend([&text[start..at], &text[at..end]]);
            (start, from) = (end, end);
        }
    }
    pieces.push(&text[start..]);
    pieces
}

/// Every text in which one tag is dropped, doubled, replaced by another or swapped with the next.
fn mutations(text: &str) -> Vec<String> {
    let pieces = pieces(text);
    let places: Vec<usize> = (1..pieces.len()).step_by(2).collect();
    let mut tags: Vec<&str> = places.iter().map(|&place| pieces[place]).collect();
    tags.sort_unstable();
    tags.dedup();
    // A tag that holds a name says something else in another's place, and is no slip there.
    tags.retain(|tag| !tag.contains('='));
    let mut texts = Vec::new();
    for &place in &places {
        let (tag, [before, after]) =
            (pieces[place], [&pieces[..place], &pieces[place + 1..]].map(<[_]>::concat));
        let doubled = [tag.repeat(2), format!("{tag}\n{tag}")];
        // Inside a string, a quotation mark's line break would be the string's own.
        let doubled =
            doubled.iter().map(String::as_str).take(if tag.contains('"') { 1 } else { 2 });
        for other in [""].into_iter().chain(doubled).chain(tags.iter().copied()) {
            texts.push(format!("{before}{other}{after}"));
        }
        if place + 2 < pieces.len() {
            let mut swapped = pieces.clone();
            swapped.swap(place, place + 2);
            texts.push(swapped.concat());
        }
    }
    texts
}

#[test]
fn one_wrong_tag_gives_the_intended_call_or_text_and_never_another_call() {
    let (intended, mut faults) = (expected_calls(), Vec::new());
    for (syntax, text) in samples() {
        let model = Model::new(&syntax_template(syntax));
        let plan = model.plan(&with_tools());
        let text = if syntax == "llama" { format!("<|python_tag|>{text}") } else { text };
        for text in mutations(&text) {
            let reply = Reply::parse(&plan, &[], &model.encode(&text));
            let is_called = |index: usize| reply.calls.contains(&intended[index]);
            let are_intended =
                reply.calls.len() == (0..2).filter(|&index| is_called(index)).count();
            let loses_nothing = (is_called(0) || reply.text.contains("8001"))
                && (is_called(1) || reply.text.contains("now") || !text.contains("now"));
            if !are_intended || !loses_nothing || reply.unfinished.is_some() {
                faults.push(format!("{syntax}: {text:?}\n  {:?}", reply.calls));
            }
        }
    }
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
}
