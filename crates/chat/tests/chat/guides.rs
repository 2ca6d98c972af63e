//! Grammars and thinking budgets, walked by scripts and by chance.

use std::hash::{DefaultHasher, Hash, Hasher};

use kiln_chat::{ChatOptions, Guide, Guides, OutputFormat, ReplyPlan, Tool, ToolChoice};
use serde_json::{Value, json};

use crate::models::{Model, Reply, TURNS, byte_tokenizer, options, syntax_template, with_tools};
use crate::tool_calls::samples;

/// Models often have more logits than their tokenizer has tokens.
const PADDING: usize = 9;

pub struct Guided<'a> {
    model: &'a Model,
    plan: ReplyPlan,
    guide: Guide,
}

pub fn guide(model: &Model, plan: &ReplyPlan) -> kiln_chat::Result<Option<Guide>> {
    let size = model.tokenizer.vocab_size() + PADDING;
    Guides::new(&model.tokenizer, size, model.template.end_tokens()).guide(plan)
}

impl<'a> Guided<'a> {
    pub fn new(model: &'a Model, options: &ChatOptions) -> Self {
        let plan = model.plan(options);
        Self { model, guide: guide(model, &plan).unwrap().unwrap(), plan }
    }

    fn allowed(&self, guide: &mut Guide) -> Vec<u32> {
        let size = self.model.tokenizer.vocab_size() + PADDING;
        let Some(mask) = guide.mask().unwrap() else { return (0..size as u32).collect() };
        let bits = (0..mask.len() * 32).filter(|token| mask[token / 32] >> (token % 32) & 1 == 1);
        bits.inspect(|&token| assert!(token < size)).map(|token| token as u32).collect()
    }

    /// Whether the guide allows `text`, as the tokenizer cuts it, and then the end.
    pub fn allows(&self, text: &str) -> bool {
        let mut guide = self.guide.clone();
        let tokens = self.model.encode(&format!("{text}</s>"));
        let fits = |token| self.allowed(&mut guide).contains(&token) && guide.accept(token).is_ok();
        tokens.into_iter().all(fits) && (guide.is_finished() || guide.mask().unwrap().is_none())
    }

    /// A random reply, with better odds for the tokens that close something.
    fn sample(&self, seed: usize) -> Reply {
        self.sample_after("", seed)
    }

    /// One that goes on from `start`. After that, it ends as soon as the guide leaves it free.
    pub fn sample_after(&self, start: &str, seed: usize) -> Reply {
        let (mut guide, mut tokens) = (self.guide.clone(), self.model.encode(start));
        tokens.iter().for_each(|&token| guide.accept(token).unwrap());
        loop {
            let draw = |&token: &u32| {
                let mut hasher = DefaultHasher::new();
                (seed, tokens.len(), token).hash(&mut hasher);
                let closes = token > 255 || b"\"]}".contains(&(token as u8));
                hasher.finish() / if closes { 16 } else { 1 }
            };
            let token = self.allowed(&mut guide).into_iter().min_by_key(draw).unwrap();
            let is_free = !start.is_empty() && guide.mask().unwrap().is_none();
            if is_free || self.model.template.end_tokens().contains(&token) {
                return Reply::parse(&self.plan, &[], &tokens);
            }
            guide.accept(token).unwrap();
            tokens.push(token);
            assert!(tokens.len() < 20_000, "the reply does not end");
        }
    }
}

fn formatted(format: OutputFormat) -> ChatOptions {
    options(|options| options.format = Some(format))
}

fn thinker() -> String {
    format!("{{# <think> #}}{}", syntax_template("hermes"))
}

pub fn assert_fits_weather(arguments: &Value) {
    assert!(arguments["city"].is_string(), "{arguments}");
    assert!((1..=9).contains(&arguments["days"].as_i64().unwrap()), "{arguments}");
    for (key, value) in arguments.as_object().unwrap() {
        let fits = match key.as_str() {
            "city" | "zip" => value.is_string(),
            "note" => value.is_string() || value.is_null(),
            "exact" => value.is_boolean(),
            "area" => value.as_array().is_some_and(|items| items.len() <= 3),
            other => other == "days",
        };
        assert!(fits, "{arguments}");
    }
}

#[test]
fn an_unconstrained_reply_has_no_guide() {
    let model = Model::new(TURNS);
    let mut options = with_tools();
    (options.thinking_budget, options.free_tool_calls) = (Some(5), true);
    assert!(guide(&model, &model.plan(&options)).unwrap().is_none());
}

#[test]
fn each_format_allows_its_texts_and_no_others() {
    let lark = "start: \"(\" start* \")\" | %json {\"type\": \"boolean\"}";
    let spaces = format!("{{{}}}", " ".repeat(30));
    let cases = [
        (
            OutputFormat::JsonObject,
            vec!["{}", "{\"a\": [1, {}],\"b\":2}"],
            vec!["[]", "{", &spaces],
        ),
        (OutputFormat::Regex(r" ?\d+/é".into()), vec!["12/é", " 1/é"], vec!["/é", "1/éé", "５/é"]),
        (
            OutputFormat::Choice(vec!["a".into(), "a\"\n".into()]),
            vec!["a", "a\"\n"],
            vec!["", "ab"],
        ),
        (OutputFormat::Lark(lark.into()), vec!["(()true)"], vec!["(()"]),
    ];
    let model = Model::new(TURNS);
    for (format, good, bad) in cases {
        let guided = Guided::new(&model, &formatted(format));
        assert!(good.iter().all(|text| guided.allows(text)), "{good:?}");
        assert!(!bad.iter().any(|text| guided.allows(text)), "{bad:?}");
    }
}

#[test]
fn a_format_begins_after_thinking() {
    let mut options = formatted(OutputFormat::JsonObject);
    for with_markers in [true, false] {
        let model = Model::with_tokenizer(&thinker(), byte_tokenizer(with_markers));
        let guided = Guided::new(&model, &options);
        assert!(guided.allows("<think>\nNot JSON.\n</think>\n\n{}") && guided.allows("{}"));
        assert!(!guided.allows("<think>Never done") && !guided.allows("<think></think>No"));
    }
    let model = Model::new(&format!("{TURNS}<think>"));
    assert!(Guided::new(&model, &options).allows("Hm</think>{}"));
    assert!(!Guided::new(&model, &options).allows("{}"));

    let model = Model::new(&syntax_template("harmony"));
    let analysis = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant";
    assert!(
        Guided::new(&model, &options).allows(&format!("{analysis}<|channel|>final<|message|>{{}}"))
    );

    options.thinking = Some(false);
    assert!(!Guided::new(&Model::new(&thinker()), &options).allows("<think></think>{}"));
}

#[test]
fn no_token_runs_from_thinking_into_the_answer() {
    let model = Model::with_tokenizer(&format!("{TURNS}<think>"), byte_tokenizer(false));
    let guided = Guided::new(&model, &formatted(OutputFormat::JsonObject));
    let mut guide = guided.guide.clone();
    let straddling = model.tokenizer.token_id(">{").unwrap();
    assert!(guided.allowed(&mut guide).contains(&straddling));
    model.encode("</think").into_iter().for_each(|token| guide.accept(token).unwrap());
    assert!(!guided.allowed(&mut guide).contains(&straddling));
}

#[test]
fn a_budget_forces_the_end_of_thinking() {
    let harmony_end = "<|end|><|start|>assistant<|channel|>final<|message|>";
    let cases = [
        (Model::new(&thinker()), "<think>", "</think>"),
        (Model::with_tokenizer(&format!("{TURNS}<think>"), byte_tokenizer(false)), "", "</think>"),
        (Model::new(&syntax_template("harmony")), "<|channel|>analysis<|message|>", harmony_end),
    ];
    for (model, open, close) in cases {
        let guided = Guided::new(&model, &options(|options| options.thinking_budget = Some(3)));
        let mut guide = guided.guide.clone();
        for token in model.encode(&format!("{open}xyz")) {
            assert_eq!(guide.mask().unwrap(), None);
            guide.accept(token).unwrap();
        }
        for token in model.encode(close) {
            assert_eq!(guided.allowed(&mut guide), [token]);
            guide.accept(token).unwrap();
        }
        assert_eq!(guide.mask().unwrap(), None);
    }
}

#[test]
fn random_replies_follow_their_schema() {
    let schema = with_tools().tools[0].parameters.clone();
    let mut options = formatted(OutputFormat::JsonSchema(schema));
    options.thinking_budget = Some(4);
    let model = Model::new(&thinker());
    let guided = Guided::new(&model, &options);
    for seed in 0..40 {
        assert_fits_weather(&serde_json::from_str(&guided.sample(seed).text).unwrap());
    }
}

#[test]
fn a_required_or_named_call_is_enforced_in_every_syntax() {
    let code = json!({"properties": {"code": {"type": "string", "pattern": "^[a-z]{3}$"}}, "required": ["code"]});
    let templates = samples().into_iter().map(|(syntax, _)| syntax_template(syntax));
    for template in templates.chain([TURNS.to_owned()]) {
        let model = Model::new(&template);
        let mut options = with_tools();
        options.tools.push(Tool::new("look-up", "", code.clone()));
        options.thinking_budget = Some(2);
        for choice in [ToolChoice::Required, ToolChoice::Named("weather".into())] {
            options.tool_choice = choice;
            let guided = Guided::new(&model, &options);
            for reply in (0..6).map(|seed| guided.sample(seed)) {
                assert!(reply.text.is_empty() && !reply.calls.is_empty(), "{template}: {reply:?}");
                for (name, arguments) in &reply.calls {
                    match name.as_str() {
                        "weather" => assert_fits_weather(arguments),
                        _ if options.tool_choice != ToolChoice::Required => panic!("called {name}"),
                        "now" => assert_eq!(*arguments, json!({})),
                        _ => assert_eq!(arguments["code"].as_str().unwrap().len(), 3),
                    }
                }
            }
        }
    }
}

#[test]
fn a_required_call_keeps_the_model_s_own_notation() {
    let cases = [
        (
            "xml",
            "<tool_call>\n<function=weather>\n<parameter=city>\na\n<b\n</parameter>\n\
                 <parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "glm",
            "<tool_call>weather<arg_key>city</arg_key><arg_value>\"</arg_value>\
                 <arg_key>days</arg_key><arg_value>3</arg_value></tool_call><tool_call>now</tool_call>",
        ),
        ("gemma", "<|tool_call>call:weather{city:<|\"|>a<|\"|>,days:3,exact:true}<tool_call|>"),
        ("python", "<|tool_call_start|>[weather(city=\"a\", days=3, exact=True)]<|tool_call_end|>"),
    ];
    let mut options = with_tools();
    options.tool_choice = ToolChoice::Required;
    for (syntax, text) in cases {
        let model = Model::new(&syntax_template(syntax));
        let guided = Guided::new(&model, &options);
        assert!(guided.allows(text) && !guided.allows(&text.replace('3', "0")), "{syntax}");
    }
}

fn with_strict_tools() -> ChatOptions {
    let mut options = with_tools();
    options.tools[0].strict = true;
    options
}

#[test]
fn a_strict_tool_leaves_text_free_and_holds_the_calls_after_it() {
    let call = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"\", \"days\": 3}}\n</tool_call>";
    for with_markers in [true, false] {
        let model = Model::with_tokenizer(&thinker(), byte_tokenizer(with_markers));
        let guided = Guided::new(&model, &with_strict_tools());
        for text in ["", "No <tool_cal> is needed.\n", "<think>Hm</think>\n\nÉ {", "A <b"] {
            assert!(guided.allows(text), "{text}");
            assert!(guided.allows(&format!("{text}{call}\n{call}")), "{text}");
            assert!(!guided.allows(&format!("{text}{}", call.replace('3', "0"))), "{text}");
        }
    }
    let model = Model::new(&syntax_template("llama"));
    let guided = Guided::new(&model, &with_strict_tools());
    let call = r#"{"name": "weather", "parameters": {"city": "", "days": 3}}"#;
    assert!(guided.allows(call) && guided.allows(&format!("<|python_tag|>{call}")));
    assert!(guided.allows("Sunny.") && !guided.allows(&format!(" {}", call.replace('3', "0"))));
}

#[test]
fn a_tool_beside_a_strict_one_may_have_any_schema() {
    let mail = json!({"type": "string", "pattern": "^(?!x).*"});
    let schema = json!({"properties": {"mail": mail, "size": {"type": "float"}}});
    let mut options = with_strict_tools();
    options.tools.push(Tool::new("send", "", schema));
    let call = "<tool_call>send<arg_key>mail</arg_key><arg_value>x</arg_value>\
        <arg_key>size</arg_key><arg_value>1.5</arg_value></tool_call>";
    assert!(Guided::new(&Model::new(&syntax_template("glm")), &options).allows(call));
}

#[test]
fn a_strict_schema_that_cannot_be_enforced_is_refused() {
    let mut options = with_strict_tools();
    options.tools[0].parameters["$defs"]["area"]["uniqueItems"] = true.into();
    for syntax in ["hermes", "xml"] {
        let model = Model::new(&syntax_template(syntax));
        let error = guide(&model, &model.plan(&options)).err().unwrap().to_string();
        assert!(error.starts_with("tools: ") && error.contains("uniqueItems"), "{error}");
    }
}

#[test]
fn a_format_with_automatic_tools_allows_either() {
    let mut options = with_tools();
    options.format = Some(OutputFormat::JsonObject);
    let model = Model::new(TURNS);
    let guided = Guided::new(&model, &options);
    let call = "<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>";
    assert!(guided.allows("{}") && guided.allows(call) && !guided.allows("Hello"));
    let quoting = "{\"a\": \"<tool_call>now</tool_call>\"}";
    assert_eq!(model.parse(&options, quoting), Reply::of("", quoting));
}

#[test]
fn impossible_and_oversized_formats_are_refused_with_the_reason() {
    let endless = json!({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]});
    let deep = (0..120).fold(json!({}), |inner, _| json!({"items": inner}));
    let grow = |inner, _| json!({"type": "array", "items": inner, "minItems": 100});
    let vast = (0..4).fold(json!({}), grow);
    let many = json!({"type": "array", "minItems": 1_000_000_000});
    let schemas = [
        (json!({"$ref": "#"}), "refers to itself"),
        (endless, "refers to itself"),
        (json!({"$ref": "elsewhere.json"}), "nothing is fetched"),
        (json!({"$ref": "#/$defs/missing"}), "missing"),
        (json!({"type": "integer", "minimum": 5, "maximum": 1}), "Unsatisfiable"),
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"const": "x".repeat(2 << 20)}), "larger than"),
        (deep, "nested"),
        (vast, "shortest value"),
        (json!({"prefixItems": vec![json!({"maxItems": 9_999}); 300]}), "add up"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
        (many.clone(), "minItems"),
    ];
    let others = [
        (OutputFormat::Regex("(".into()), "regex"),
        (OutputFormat::Choice(Vec::new()), "no choices"),
        (OutputFormat::Lark("start: missing".into()), "missing"),
        (OutputFormat::Lark(format!("start: %json {many}")), "minItems"),
    ];
    let model = Model::new(&thinker());
    let schemas = schemas.map(|(schema, reason)| (OutputFormat::JsonSchema(schema), reason));
    for (format, reason) in schemas.into_iter().chain(others) {
        let error = guide(&model, &model.plan(&formatted(format))).err().expect(reason).to_string();
        assert!(error.starts_with("response_format: ") && error.contains(reason), "{error}");
    }
}

#[test]
fn the_limits_of_machine_numbers_are_enforced() {
    let model = Model::new(TURNS);
    for (kind, minimum, maximum, outside) in [
        ("integer", json!(i64::MIN), json!(i64::MAX), "-9223372036854775809"),
        ("integer", json!(0), json!(u64::MAX), "18446744073709551616"),
        ("number", json!(f32::MIN), json!(f32::MAX), "1e39"),
    ] {
        let id = json!({"type": kind, "minimum": minimum, "maximum": maximum});
        let schema = json!({"type": "object", "properties": {"id": {"anyOf": [id]}}});
        let guided = Guided::new(&model, &formatted(OutputFormat::JsonSchema(schema)));
        let allows = |id: &str| guided.allows(&format!("{{\"id\": {id}}}"));
        assert!(allows("7") && allows("1798218000123456789") && !allows(outside), "{maximum}");
    }
}

#[test]
fn objects_keep_to_their_listed_properties_unless_the_schema_needs_more() {
    let with = |name: &str| json!({"properties": {name: {"type": "null"}}, "required": [name]});
    let mut open = with("a");
    open["additionalProperties"] = true.into();
    let model = Model::new(TURNS);
    let cases =
        [(with("a"), false), (open, true), (json!({"allOf": [with("a"), with("b")]}), true)];
    for (schema, allows_more) in cases {
        let guided = Guided::new(&model, &formatted(OutputFormat::JsonSchema(schema)));
        assert_eq!(guided.allows("{\"a\": null, \"b\": null}"), allows_more);
    }
}

#[test]
fn a_tagged_union_is_enforced() {
    let kind =
        |tag| json!({"type": "object", "properties": {"k": {"const": tag}}, "required": ["k"]});
    let union = json!({"oneOf": [{"$ref": "#/$defs/one"}, kind(2)], "$defs": {"one": kind(1)},
                       "discriminator": {"propertyName": "k"}});
    let model = Model::new(TURNS);
    let guided = Guided::new(&model, &formatted(OutputFormat::JsonSchema(union)));
    assert!(
        guided.allows("{\"k\":1}") && guided.allows("{\"k\":2}") && !guided.allows("{\"k\":3}")
    );
}

#[test]
fn a_schema_may_refer_to_itself_where_it_can_stop() {
    let children = json!({"type": "array", "items": {"$ref": "#"}});
    let tree = json!({"type": "object", "properties": {"c": children}, "required": ["c"]});
    let model = Model::new(TURNS);
    let guided = Guided::new(&model, &formatted(OutputFormat::JsonSchema(tree)));
    assert!(guided.allows("{\"c\": [{\"c\": []}]}") && !guided.allows("{\"c\": [{}]}"));
}

#[test]
fn a_lenient_schema_is_enforced_as_far_as_it_can_be() {
    let pet =
        |kind| json!({"properties": {"kind": {"const": kind, "default": kind}}, "type": "object"});
    let pets = json!({"oneOf": [{"$ref": "#/$defs/cat"}, pet("dog")],
                      "discriminator": {"propertyName": "kind"}});
    let record = json!({"type": "object", "propertyNames": {"type": "string"},
                        "additionalProperties": {"type": "number"}});
    let cases = [
        (json!({"type": "string", "format": "path"}), "\"a/b\"", "1"),
        (json!({"type": "string", "pattern": "^(?!x)\\bz", "maxLength": 2}), "\"xy\"", "\"xyz\""),
        (json!({"type": "array", "items": {"type": "null"}, "uniqueItems": true}), "[null]", "[1]"),
        (json!({"type": "integer", "nullable": true}), "null", "\"\""),
        (pets.clone(), "{\"kind\": \"cat\"}", "{}"),
        (pets, "{\"kind\": \"dog\"}", "{\"kind\": \"cow\"}"),
        (record, "{\"a\": 1.5}", "{\"a\": true}"),
    ];
    let model = Model::new(TURNS);
    for (value, good, bad) in cases {
        let schema =
            json!({"properties": {"v": value}, "required": ["v"], "$defs": {"cat": pet("cat")}});
        let guided = Guided::new(&model, &formatted(OutputFormat::LenientJsonSchema(schema)));
        let allows = |value| guided.allows(&format!("{{\"v\": {value}}}"));
        assert!(allows(good) && !allows(bad), "{value}");
    }
}

#[test]
fn gbnf_allows_its_texts_and_names_its_faults() {
    let nested = "# Lists.\r\nroot ::= list-of\r\nlist-of ::= \"[\" (\n  item (\",\" ws item)*\n)? \"]\"\n\
        item ::= list-of | [0-9a-c\\]-]{1,2} | \"\\u00e9\\\"\" # A comment.\nws ::= | \" \"\n";
    let cases = [
        ("root ::= \"yes\" | \"no\"", vec!["yes", "no"], vec!["", "yesno"]),
        ("root ::= [^\\n/]+ \"a\" .", vec!["baa\n"], vec!["a!", "/a!"]),
        (nested, vec!["[]", "[1a, [],[é\",]-]]"], vec!["[123]", "[d]", "[[]", "[1,  2]"]),
    ];
    let model = Model::new(TURNS);
    for (grammar, good, bad) in cases {
        let guided = Guided::new(&model, &formatted(OutputFormat::Gbnf(grammar.into())));
        good.iter().for_each(|text| assert!(guided.allows(text), "{text}"));
        bad.iter().for_each(|text| assert!(!guided.allows(text), "{text}"));
    }
    let deep = format!("root ::= {}", "(".repeat(5_000));
    for (grammar, reason) in [
        ("root ::= a", "`a` is not defined"),
        ("a ::= \"x\"", "`root` is not defined"),
        ("root ::= \"x\"\nb ::= (\"y", "line 2"),
        (&deep, "nested"),
    ] {
        let plan = model.plan(&formatted(OutputFormat::Gbnf(grammar.into())));
        let error = guide(&model, &plan).err().unwrap().to_string();
        assert!(error.contains(reason), "{error}");
    }
}
