//! The syntaxes of tool calls.

use kiln_chat::{ChatOptions, ReplyEnd, ReplyEvent, ReplyParser, ToolChoice};
use serde_json::{Value, json};

use crate::models::{Model, Reply, bytes, syntax_template, with_tools};

const JSON: &str = r#"{"city": "Z\u00fcrich \"<b>\", it's\n\ud83e\udd80", "zip": "8001", "days": 3,
    "exact": true, "area": [1.5, "n", null], "note": null}"#;
const CITY: &str = "Zürich \"<b>\", it's\n🦀";

/// A call of `weather` with the arguments above and then one of `now`, in every syntax.
pub fn samples() -> Vec<(&'static str, String)> {
    let bare = [
        ("city", CITY),
        ("zip", "8001"),
        ("days", "3"),
        ("exact", "True"),
        ("area", "[1.5, \"n\", null]"),
        ("note", "None"),
    ];
    let each =
        |form: &str| bare.map(|(key, value)| form.replace('K', key).replace('V', value)).concat();
    let xml = each("<parameter=K>\nV\n</parameter>\n");
    let minimax = each("<parameter name=\"K\">V</parameter>\n");
    let glm = each("<arg_key>K</arg_key><arg_value>V</arg_value>");
    let glm_lines = each("<arg_key>K</arg_key>\n<arg_value>V</arg_value>\n");
    let gemma = format!("area:[1.5,`n`,null],city:`{CITY}`,days:3,exact:true,note:None,zip:`8001`");
    let python = "city='Zürich \"<b>\", it's\\n🦀', zip=\"8001\", days=3, exact=True, \
        area=(1.5, 'n', None,), note=None";
    let forms = [
        (
            "hermes",
            "<tool_call>\n{\"name\": \"N\", \"arguments\": A}\n</tool_call>",
            "\n",
            [JSON, "{}"],
        ),
        ("xml", "<tool_call>\n<function=N>\nA</function>\n</tool_call>", "\n", [&xml, ""]),
        ("llama", "{\"name\": \"N\", \"parameters\": A}", "; ", [JSON, "{}"]),
        ("mistral list", "{\"name\": \"N\", \"arguments\": A, \"id\": \"x\"}", ", ", [JSON, "{}"]),
        ("mistral", "[TOOL_CALLS]N[ARGS]A", "", [JSON, "{}"]),
        ("mistral ids", "[TOOL_CALLS]N[CALL_ID]abc123def[ARGS]A", "", [JSON, "{}"]),
        ("gemma", "<|tool_call>call:N{A}<tool_call|>", "", [&gemma.replace('`', "<|\"|>"), ""]),
        ("glm", "<tool_call>NA</tool_call>", "", [&glm, ""]),
        ("glm lines", "<tool_call>N\nA</tool_call>", "\n", [&glm_lines, ""]),
        ("deepseek", "<｜tool▁call▁begin｜>N<｜tool▁sep｜>A<｜tool▁call▁end｜>", "", [JSON, "{}"]),
        (
            "deepseek fenced",
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>N\n```json\nA\n```<｜tool▁call▁end｜>",
            "\n",
            [JSON, "{}"],
        ),
        ("minimax", "<invoke name=\"N\">\nA</invoke>", "\n", [&minimax, ""]),
        ("nemotron", "{\"name\": \"N\", \"arguments\": A}", ", ", [JSON, "{}"]),
        ("granite", "{\"name\": \"N\", \"arguments\": A}", ", ", [JSON, "{}"]),
        ("python", "N(A)", ", ", [python, ""]),
        (
            "harmony",
            "<|channel|>commentary to=functions.N <|constrain|>json<|message|>A",
            "<|call|><|start|>assistant",
            [JSON, "{}"],
        ),
    ];
    let samples = forms.map(|(syntax, form, separator, arguments)| {
        let (before, after) = form.rsplit_once('A').unwrap();
        let call = |name, arguments| format!("{}{arguments}{after}", before.replace('N', name));
        let calls = [call("weather", arguments[0]), call("now", arguments[1])].join(separator);
        let text = match syntax {
            "mistral list" => format!("[TOOL_CALLS][{calls}]"),
            "deepseek" | "deepseek fenced" => {
                format!("<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>")
            }
            "minimax" => format!("<minimax:tool_call>\n{calls}\n</minimax:tool_call>"),
            "nemotron" => format!("<TOOLCALL>[{calls}]</TOOLCALL>"),
            "granite" => format!("<|tool_call|>[{calls}]"),
            "python" => format!("<|tool_call_start|>[{calls}]<|tool_call_end|>"),
            _ => calls,
        };
        (syntax, text)
    });
    samples.into()
}

pub fn expected_calls() -> Vec<(String, Value)> {
    vec![("weather".into(), serde_json::from_str(JSON).unwrap()), ("now".into(), json!({}))]
}

fn hermes(text: &str) -> Reply {
    Model::new(&syntax_template("hermes")).parse(&with_tools(), text)
}

#[test]
fn every_syntax_gives_the_same_typed_calls() {
    for (syntax, text) in samples() {
        let model = Model::new(&syntax_template(syntax));
        let expected = Reply { calls: expected_calls(), ..Reply::default() };
        assert_eq!(model.parse(&with_tools(), &text), expected, "{syntax}");

        let mut single = with_tools();
        single.single_tool_call = true;
        let reply = model.parse(&single, &text);
        assert_eq!((&reply.calls[..], reply.end), (&expected.calls[..1], Some(ReplyEnd::ToolCall)));
    }
}

#[test]
fn a_reply_cut_at_any_byte_has_only_true_calls() {
    for (syntax, text) in samples() {
        let plan = Model::new(&syntax_template(syntax)).plan(&with_tools());
        let tokens = bytes(&text);
        for cut in 0..tokens.len() {
            let reply = Reply::cut_short(&plan, &tokens[..cut]);
            assert!(expected_calls().starts_with(&reply.calls), "{syntax} at {cut}: {reply:?}");
        }
    }
}

#[test]
fn thinking_and_text_may_surround_calls() {
    let model = Model::new(&format!("{{# <think> #}}{}", syntax_template("hermes")));
    let call = "<tool_call>{\"name\": \"now\"}</tool_call>";
    let reply =
        model.parse(&with_tools(), &format!("<think>{call}</think>\n\nWait.\n\n{call}\nDone. "));
    assert_eq!(
        reply,
        Reply { calls: expected_calls().split_off(1), ..Reply::of(call, "Wait.\nDone. ") }
    );
}

#[test]
fn what_does_not_parse_is_text() {
    let broken = [
        (
            "hermes",
            "See \n<tool_call>\n{\"name\": \"now\", \"arguments\": {\"a\": oops}}\n</tool_call> ok",
        ),
        ("hermes", "The <tool_call> tag is for calls. <tool_ca"),
        ("hermes", "<tool_call>{\"name\": \"now\", \"arguments\": {\"a\": 1"),
        ("xml", "<tool_call>\n<function=now>\nhello\n</function>\n</tool_call>"),
        ("llama", " {\"name\": \"Ada\", \"parameters\": {}}"),
        ("llama", "{\"age\": 3}"),
        ("llama", "<|python_tag|>print(1)"),
        ("mistral", "[TOOL_CALLS]now[ARGS]7"),
        ("gemma", "<|tool_call>call:now{a:}<tool_call|>"),
        ("deepseek", "<｜tool▁calls▁begin｜>no"),
        ("python", "<|tool_call_start|>[now(1)]<|tool_call_end|>"),
        ("harmony", "No header."),
    ];
    for (syntax, text) in broken {
        let reply = Model::new(&syntax_template(syntax)).parse(&with_tools(), text);
        assert_eq!(reply, Reply::of("", text));
    }
    let deep = format!("<tool_call>{{\"arguments\": {}", "[".repeat(5_000));
    assert_eq!(hermes(&deep), Reply::of("", &deep));
}

#[test]
fn a_call_is_text_when_no_tool_is_offered() {
    let model = Model::new(&syntax_template("hermes"));
    let text = &samples()[0].1;
    let mut forbidden = with_tools();
    forbidden.tool_choice = ToolChoice::None;
    for options in [ChatOptions::default(), forbidden] {
        assert_eq!(model.parse(&options, text), Reply::of("", text));
    }
}

#[test]
fn json_calls_may_be_loose_and_are_typed_by_the_schema() {
    let arguments = r#"{"zip": 8001, "days": "3", "exact": "yes", "area": "[1.5]", "other": "7"}"#;
    let typed = json!({"zip": "8001", "days": 3, "exact": "yes", "area": [1.5], "other": "7"});
    let forms = [
        format!("{{\"arguments\": {arguments}, \"name\": \"weather\"}}</tool_call>"),
        format!("{{\"name\": \"weather\", \"arguments\": {}}}", Value::from(arguments)),
    ];
    for form in forms {
        let expected = Reply { calls: vec![("weather".into(), typed.clone())], ..Reply::default() };
        assert_eq!(hermes(&format!("<tool_call>{form}")), expected);
    }
}

#[test]
fn long_arguments_stream_and_are_not_repeated_when_cut_short() {
    let long = "x".repeat(400);
    for (syntax, text) in samples() {
        let start = text.find("rich").unwrap();
        let model = Model::new(&syntax_template(syntax));
        let mut parser = ReplyParser::new(&model.plan(&with_tools()), &[]);
        let begun = format!("{}{long}", &text[..start]);
        bytes(&begun).into_iter().for_each(|token| drop(parser.push(token)));
        assert_eq!(
            parser.push(b'y'.into()),
            [ReplyEvent::ToolCallArguments("y".into())],
            "{syntax}"
        );
        assert_eq!(parser.cut_short(), [], "{syntax}");
    }
}

#[test]
fn a_call_that_breaks_after_it_began_to_stream_follows_as_text() {
    let text = format!(
        "<tool_call>{{\"name\": \"now\", \"arguments\": {{\"a\": \"{}\" oops",
        "x".repeat(400)
    );
    let reply = hermes(&text);
    assert_eq!(reply, Reply { broken: 1, ..Reply::of("", &text) });
    let unclosed = text.replace("\" oops", "");
    assert_eq!(hermes(&unclosed), Reply { broken: 1, ..Reply::of("", &unclosed) });
}
