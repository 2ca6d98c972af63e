//! Text, stop strings and thinking.

use kiln_chat::{ChatOptions, Message, PromptEnd, ReplyEnd, ReplyEvent, ReplyParser, ReplyPlan};

use crate::models::{Model, Reply, TURNS, bytes, options, syntax_template};

fn complete(text: &str, stops: &[&str]) -> (String, Option<ReplyEnd>) {
    let model = Model::new(TURNS);
    let plan = ReplyPlan::completion(&model.tokenizer, &[], None);
    let stops: Vec<String> = stops.iter().map(|stop| stop.to_string()).collect();
    let reply = Reply::parse(&plan, &stops, &bytes(text));
    for cut in (0..text.len()).filter(|&cut| text.is_char_boundary(cut)) {
        let tokens = [model.encode(&text[..cut]), model.encode(&text[cut..])].concat();
        assert_eq!(Reply::parse(&plan, &stops, &tokens), reply);
    }
    (reply.text, reply.end)
}

#[test]
fn a_stop_string_matches_across_tokens_and_a_near_miss_loses_nothing() {
    let stopped =
        |text: &str, stop: &str| (text.to_owned(), Some(ReplyEnd::StopString(stop.into())));
    assert_eq!(complete("x aab aaab y", &["aaab", ""]), stopped("x aab ", "aaab"));
    assert_eq!(complete("x東京都", &["京都"]), stopped("x東", "京都"));
    assert_eq!(complete("x ab", &[" ab", "a"]), stopped("x ", "a"));
    assert_eq!(complete("\n<think> STO", &["STOP"]), ("\n<think> STO".into(), None));
}

#[test]
fn text_comes_out_at_once_and_special_tokens_never() {
    let model = Model::new(TURNS);
    let mut parser = ReplyParser::new(&model.plan(&ChatOptions::default()), &["stop".into()]);
    let events: Vec<_> =
        model.encode("x<|turn|> s!").iter().map(|&token| parser.push(token)).collect();
    let text = |text: &str| vec![ReplyEvent::Text(text.into())];
    assert_eq!(events, [text("x"), vec![], text(" "), vec![], text("s!")]);
}

#[test]
fn thinking_is_split_from_the_answer_in_each_family() {
    let analysis = "<|channel|>analysis<|message|>Hm\n\nso.<|end|>\
        <|start|>assistant<|channel|>final<|message|>Yes. ";
    let cases = [
        (format!("{{# <think> #}}{TURNS}"), "\n<think>\nHm\n\nso.\n</think>\n\nYes. "),
        (format!("{TURNS}<think>"), "Hm\n\nso.</think>Yes. "),
        (format!("{{# [THINK] #}}{TURNS}"), "[THINK]Hm\n\nso.[/THINK]Yes. "),
        (syntax_template("gemma"), "<|channel>thought\nHm\n\nso.\n<channel|>Yes. "),
        (syntax_template("harmony"), analysis),
    ];
    for (template, text) in cases {
        let model = Model::new(&template);
        assert_eq!(model.parse(&ChatOptions::default(), text), Reply::of("Hm\n\nso.", "Yes. "));
        let cut_short = &text[..text.find("so").unwrap()];
        assert_eq!(model.parse(&ChatOptions::default(), cut_short), Reply::of("Hm\n\n", ""));
    }
}

#[test]
fn thinking_opens_only_at_the_start_and_ignores_stop_strings() {
    let model = Model::new(&format!("{{# <think> #}}{TURNS}"));
    for text in ["Use <think>x</think>", " <thin", "\n\nx"] {
        assert_eq!(model.parse(&ChatOptions::default(), text), Reply::of("", text));
    }
    let plan = model.plan(&ChatOptions::default());
    let tokens = model.encode("<think>x.y</think>z.w");
    let reply = Reply::parse(&plan, &[".".into()], &tokens);
    assert_eq!((&*reply.thinking, &*reply.text), ("x.y", "z"));

    let mut parser = ReplyParser::new(&plan, &[]);
    tokens.iter().for_each(|&token| drop(parser.push(token)));
    assert_eq!(parser.thinking_tokens(), 3);
}

#[test]
fn a_continued_message_goes_on_where_it_stopped() {
    let model = Model::new(&format!("{{# <think> #}}{TURNS}"));
    let options = options(|options| options.prompt_end = PromptEnd::Continue);
    let reply = |begun: &str| {
        let plan = model.prompt(&[Message::user("Q"), Message::assistant(begun)], &options).plan;
        Reply::parse(&plan, &[], &model.encode("\nx</think>y"))
    };
    assert_eq!(reply("<think>So"), Reply::of("\nx", "y"));
    assert_eq!(reply("So"), Reply::of("", "\nx</think>y"));
}
