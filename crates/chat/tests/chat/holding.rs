//! Calls that the model chooses to make, held to their tools from where they open.

use kiln_chat::{ChatOptions, Tool};
use serde_json::{Value, json};

use crate::guides::{Guided, assert_fits_weather, guide};
use crate::models::{Model, byte_tokenizer, options, syntax_template, with_tools};
use crate::tool_calls::samples;

/// The least of a call after which it is held.
fn opening(syntax: &str) -> &'static str {
    match syntax {
        "hermes" => "<tool_call>\n{",
        "xml" => "<tool_call>\n<function",
        "llama" => "<|python_tag|>{",
        "mistral list" => "[TOOL_CALLS][{",
        "mistral" | "mistral ids" => "[TOOL_CALLS]w",
        "gemma" => "<|tool_call>call",
        "glm" | "glm lines" => "<tool_call>w",
        "deepseek" => "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>w",
        "deepseek fenced" => "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f",
        "minimax" => "<minimax:tool_call>\n<invoke",
        "nemotron" => "<TOOLCALL>[{",
        "granite" => "<|tool_call|>[{",
        "python" => "<|tool_call_start|>[w",
        _ => "<|channel|>commentary to",
    }
}

#[test]
fn a_valid_call_passes_and_a_wrong_name_key_or_value_does_not() {
    for (syntax, text) in samples() {
        // The samples are the parser's, with a few spellings that no grammar has to allow.
        let text = text.replace("(1.5, 'n', None,)", "[1.5, 'n', None]");
        for with_markers in [true, false] {
            let model =
                Model::with_tokenizer(&syntax_template(syntax), byte_tokenizer(with_markers));
            let guided = Guided::new(&model, &with_tools());
            assert!(guided.allows(&text), "{syntax}");
            let text =
                if syntax == "llama" { format!("<|python_tag|>{text}") } else { text.clone() };
            for (right, wrong) in
                [("weather", "echo"), ("zip", "zap"), ("days", "zip"), ("1.5", "2")]
            {
                assert!(!guided.allows(&text.replace(right, wrong)), "{syntax}: {wrong}");
            }
        }
    }
}

#[test]
fn whatever_follows_an_opening_is_a_valid_call() {
    for (syntax, _) in samples() {
        let model = Model::new(&syntax_template(syntax));
        for strict in [false, true] {
            let mut options = with_tools();
            options.tools.truncate(1);
            options.tools[0].strict = strict;
            let guided = Guided::new(&model, &options);
            for reply in (0..6).map(|seed| guided.sample_after(opening(syntax), seed)) {
                assert_eq!(reply.calls.len(), 1, "{syntax}: {reply:?}");
                assert_fits_weather(&reply.calls[0].1);
            }
        }
    }
}

#[test]
fn arguments_may_come_in_any_order_but_only_once() {
    let model = Model::new(&syntax_template("hermes"));
    let guided = Guided::new(&model, &with_tools());
    let allows = |arguments: &str| {
        guided.allows(&format!("<tool_call>{{\"name\":\"weather\",\"arguments\":{arguments}}}"))
    };
    assert!(allows("{\n  \"exact\": true,\n  \"days\": 3,\n  \"zip\": \"\",\n  \"city\": \"\"\n}"));
    assert!(!allows(r#"{"days": 3}"#) && !allows(r#"{"days": 3, "city": "", "days": 3}"#));
    assert!(!allows(r#"{"properties": {"days": 3, "city": ""}}"#));
}

#[test]
fn text_that_speaks_of_a_call_is_left_free() {
    for (syntax, text) in samples().into_iter().filter(|(syntax, _)| *syntax != "harmony") {
        let model = Model::new(&syntax_template(syntax));
        let guided = Guided::new(&model, &with_tools());
        let marker = opening(syntax).split_inclusive(['>', ']']).next().unwrap();
        let wrong = text.replace("weather", "echo");
        for text in [format!("The {marker} tag, or `{marker}`."), format!("So:\n```\n{wrong}\n```")]
        {
            assert!(guided.allows(&text), "{text}");
        }
    }
}

fn with_tool(parameters: Value) -> ChatOptions {
    let mut options = with_tools();
    options.tools.push(Tool::new("f", "", parameters));
    options
}

#[test]
fn what_cannot_be_enforced_is_left_free_and_costs_no_other_tool() {
    let model = Model::new(&syntax_template("hermes"));
    let call = |name, arguments| {
        format!("<tool_call>{{\"name\": \"{name}\", \"arguments\": {arguments}}}")
    };
    for value in [
        json!({"type": "string", "pattern": "^(?!\\.)x"}),
        json!({"type": "text", "required": true}),
        json!({"$ref": "https://example.com/schema"}),
        json!({"$ref": "#/properties/v"}),
        json!({"type": "integer", "minimum": 5, "maximum": 1}),
        json!({"type": "string", "minLength": "many"}),
    ] {
        let guided =
            Guided::new(&model, &with_tool(json!({"properties": {"v": value}, "required": ["v"]})));
        assert!(guided.allows(&call("f", r#"{"v": "a"}"#)), "{value}");
        assert!(!guided.allows(&call("weather", "{}")), "{value}");
    }
}

#[test]
fn a_schema_is_kept_in_each_syntax_s_own_notation() {
    let edit = json!({"type": "object", "properties": {"old": {"type": "string"}, "all": {"type": "boolean"}},
                      "required": ["old"]});
    let options = with_tool(json!({"required": ["edits"], "properties": {
        "edits": {"type": "array", "items": edit, "minItems": 1},
        "id": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 4},
        "mode": {"enum": ["no", "fast", null]},
        "extra": {"type": "object"},
    }}));
    let xml = "<tool_call>\n<function=f>\n<parameter=id>\nabc\n</parameter>\n<parameter=mode>\nno\n</parameter>\n\
        <parameter=extra>\n{\"k\": [1]}\n</parameter>\n<parameter=edits>\n[{'all': True, 'old': 'x'}]\n</parameter>\n</function>";
    let gemma = "<|tool_call>call:f{edits:[{all:true,old:`x`}],extra:{k:[1]},id:`abc`,mode:`no`}";
    let python = "<|tool_call_start|>[f(mode='no', id=\"abc\", extra={'k': [1]}, edits=[{'old': 'x', 'all': True}])]";
    let expected = json!({"id": "abc", "mode": "no", "extra": {"k": [1]}, "edits": [{"all": true, "old": "x"}]});
    for (syntax, text) in
        [("xml", xml), ("gemma", &gemma.replace('`', "<|\"|>")), ("python", python)]
    {
        let model = Model::new(&syntax_template(syntax));
        let guided = Guided::new(&model, &options);
        assert!(guided.allows(text), "{syntax}");
        assert_eq!(model.parse(&options, text).calls, [("f".into(), expected.clone())]);
        for (right, wrong) in [("abc", "ab1"), ("abc", "abcde"), ("no", "so"), ("old", "new")] {
            assert!(!guided.allows(&text.replace(right, wrong)), "{syntax}: {wrong}");
        }
    }
}

#[test]
fn holding_goes_on_after_a_dropped_closing_tag() {
    let model = Model::new(&syntax_template("xml"));
    let guided = Guided::new(&model, &with_tools());
    for city in ["Oslo\n", "Oslo</parameter>\n"] {
        let call = |days| {
            format!(
                "<tool_call><function=weather><parameter=city>\n{city}<parameter=days>\n{days}\n</function>"
            )
        };
        assert!(guided.allows(&call(3)) && !guided.allows(&call(0)), "{city}");
    }
}

#[test]
fn free_calls_hold_only_strict_tools() {
    let model = Model::new(&syntax_template("hermes"));
    let mut free =
        options(|options| (options.tools, options.free_tool_calls) = (with_tools().tools, true));
    assert!(guide(&model, &model.plan(&free)).unwrap().is_none());
    free.tools[1].strict = true;
    let guided = Guided::new(&model, &free);
    let allows = |name| {
        guided.allows(&format!("<tool_call>{{\"name\": \"{name}\", \"arguments\": {{\"a\": 1}}}}"))
    };
    assert!(allows("weather") && !allows("now"));
}
