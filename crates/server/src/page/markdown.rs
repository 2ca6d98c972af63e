//! Markdown as models write it. HTML stays text and an image becomes a link, so that a reply can
//! neither run nor load anything.

use std::borrow::Cow;

use comrak::nodes::{ListType, NodeValue, TableAlignment};
use comrak::{Arena, Node as Parsed, Options, parse_document};

use super::maths;
use super::tree::{Element, MAX_DEPTH, Node, push_text};

const LINK_SCHEMES: [&str; 3] = ["http://", "https://", "mailto:"];

pub fn render(text: &str) -> Vec<Node> {
    let (arena, options) = (Arena::new(), options());
    children(parse_document(&arena, &fence_maths(text, &options), &options), 0)
}

fn options() -> Options<'static> {
    let mut options = Options::default();
    let extension = &mut options.extension;
    extension.autolink = true;
    extension.cjk_friendly_emphasis = true;
    extension.math_dollars = true;
    extension.math_latex = true;
    extension.strikethrough = true;
    extension.table = true;
    extension.tasklist = true;
    options.parse.escaped_char_spans = true;
    options
}

/// Turns `$$`, or `\[` and `\]`, on lines of their own into a fence, inside which a line that starts
/// with `=`, `-` or `+` is no Markdown.
fn fence_maths<'a>(text: &'a str, options: &Options) -> Cow<'a, str> {
    if !text.lines().any(|line| closer_of(line).is_some()) {
        return text.into();
    }
    let mut lines: Vec<Cow<str>> = text.split_inclusive('\n').map(Cow::from).collect();
    let mut is_code = vec![false; lines.len() + 1];
    let arena = Arena::new();
    for node in parse_document(&arena, text, options).descendants() {
        let data = node.data();
        if let NodeValue::CodeBlock(_) = data.value {
            let (first, last) = (data.sourcepos.start.line, data.sourcepos.end.line);
            is_code.iter_mut().take(last + 1).skip(first).for_each(|line| *line = true);
        }
    }
    let mut opened: Option<(usize, &str)> = None;
    for at in (0..lines.len()).filter(|at| !is_code[at + 1]) {
        if let Some((start, closer)) = opened.take_if(|(_, closer)| lines[at].trim() == *closer) {
            lines[start] = lines[start].replace(lines[start].trim(), "```math").into();
            lines[at] = lines[at].replace(closer, "```").into();
        } else if let Some(closer) = closer_of(&lines[at]) {
            opened = Some((at, closer));
        } else if lines[at].contains("$$") {
            opened = None;
        }
    }
    lines.concat().into()
}

fn closer_of(line: &str) -> Option<&'static str> {
    match line.trim() {
        "$$" => Some("$$"),
        r"\[" => Some(r"\]"),
        _ => None,
    }
}

fn children(parent: Parsed, depth: usize) -> Vec<Node> {
    let mut nodes = Vec::new();
    if depth > MAX_DEPTH {
        push_text(&mut nodes, &plain_text(parent));
        return nodes;
    }
    let keeps_backslashes = has_windows_path(parent);
    let is_cell = matches!(parent.data().value, NodeValue::TableCell);
    for child in parent.children() {
        match &child.data().value {
            NodeValue::Text(text) => push_text(&mut nodes, text),
            NodeValue::SoftBreak | NodeValue::LineBreak => push_text(&mut nodes, "\n"),
            // A cell has no other way to break a line.
            NodeValue::HtmlInline(tag)
                if is_cell && ["<br>", "<br/>", "<br />"].contains(&&**tag) =>
            {
                push_text(&mut nodes, "\n");
            }
            NodeValue::HtmlInline(text) => push_text(&mut nodes, text),
            NodeValue::Escaped => {
                let backslash = if keeps_backslashes { "\\" } else { "" };
                push_text(&mut nodes, &format!("{backslash}{}", plain_text(child)));
            }
            value => nodes.push(Node::Element(element(child, value, depth + 1))),
        }
    }
    nodes
}

fn element(node: Parsed, value: &NodeValue, depth: usize) -> Element {
    let around = |tag: &str| Element::new(tag, children(node, depth));
    match value {
        NodeValue::Paragraph => around("p"),
        // The page's own headings take the first two levels.
        NodeValue::Heading(heading) => around(&format!("h{}", (heading.level + 2).min(6))),
        NodeValue::BlockQuote => around("blockquote"),
        NodeValue::ThematicBreak(_) => around("hr"),
        NodeValue::List(list) if list.list_type == ListType::Bullet => around("ul"),
        NodeValue::List(list) => around("ol").with("start", list.start.to_string()),
        NodeValue::Item(_) => around("li"),
        NodeValue::TaskItem(task) => {
            around("li").with("class", if task.symbol.is_some() { "done" } else { "to-do" })
        }
        NodeValue::Table(_) => around("table"),
        NodeValue::TableRow(_) => around("tr"),
        NodeValue::TableCell => cell(node, children(node, depth)),
        NodeValue::Emph(_) => around("em"),
        NodeValue::Strong(_) => around("strong"),
        NodeValue::Strikethrough(_) => around("del"),
        NodeValue::Code(code) => Element::with_text("code", &code.literal),
        NodeValue::CodeBlock(block) => match block.info.split([' ', ',', ':']).next() {
            Some("math") => maths::render(&block.literal, true),
            language => Element::with_text("pre", block.literal.trim_end_matches('\n'))
                .with("data-language", language.unwrap_or_default()),
        },
        NodeValue::HtmlBlock(block) => Element::with_text("p", block.literal.trim_end()),
        NodeValue::Math(math) => maths::render(&math.literal, math.display_math),
        NodeValue::Link(target) | NodeValue::Image(target) => {
            link(&target.url, children(node, depth))
        }
        _ => around("span"),
    }
}

/// An address that is not for the web or for mail is shown, and cannot be followed.
fn link(url: &str, mut label: Vec<Node>) -> Element {
    let has_scheme =
        |own: &&str| url.get(..own.len()).is_some_and(|it| it.eq_ignore_ascii_case(own));
    if !LINK_SCHEMES.iter().any(has_scheme) {
        push_text(&mut label, &format!(" ({url})"));
        return Element::new("span", label);
    }
    if label.is_empty() {
        push_text(&mut label, url);
    }
    Element::new("a", label).with("href", url)
}

fn cell(node: Parsed, children: Vec<Node>) -> Element {
    let (mut tag, mut alignment) = ("td", None);
    for ancestor in node.ancestors().take(3) {
        match &ancestor.data().value {
            NodeValue::TableRow(row) if row.header => tag = "th",
            NodeValue::Table(table) => {
                alignment = table.alignments.get(node.preceding_siblings().count() - 1).copied();
            }
            _ => {}
        }
    }
    let cell = Element::new(tag, children);
    match alignment {
        Some(TableAlignment::Center) => cell.with("class", "center"),
        Some(TableAlignment::Right) => cell.with("class", "right"),
        _ => cell,
    }
}

/// CommonMark drops a backslash before punctuation. One who writes `C:\Users` or `C:\*.txt` is not
/// escaping anything, so in that text they all stay.
fn has_windows_path(parent: Parsed) -> bool {
    parent.children().any(|child| {
        let NodeValue::Text(text) = &child.data().value else { return false };
        let last_word =
            text.rsplit(|letter: char| !letter.is_alphanumeric() && letter != ':').next();
        let is_drive = matches!(last_word.map(str::as_bytes), Some([b'A'..=b'Z', b':']));
        let escapes_no_backslash = |next: Parsed| {
            matches!(next.data().value, NodeValue::Escaped) && plain_text(next) != "\\"
        };
        text.split('\\').skip(1).any(|rest| rest.starts_with(char::is_alphanumeric))
            || is_drive && child.next_sibling().is_some_and(escapes_no_backslash)
    })
}

fn plain_text(node: Parsed) -> String {
    let text_of = |node: Parsed| match &node.data().value {
        NodeValue::Text(text) => text.to_string(),
        NodeValue::HtmlInline(text) => text.clone(),
        NodeValue::Code(code) => code.literal.clone(),
        NodeValue::CodeBlock(block) => block.literal.clone(),
        NodeValue::HtmlBlock(block) => block.literal.clone(),
        NodeValue::Math(math) => math.literal.clone(),
        NodeValue::SoftBreak | NodeValue::LineBreak => "\n".into(),
        _ => String::new(),
    };
    node.descendants().map(text_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each element as `tag name=value{children}`.
    fn outline(nodes: &[Node]) -> String {
        let describe = |node: &Node| match node {
            Node::Text(text) => text.clone(),
            Node::Element(Element { tag, attributes, children }) => {
                let pairs = attributes.iter().map(|(name, value)| [" ", name, "=", value].concat());
                format!("{tag}{}{{{}}}", pairs.collect::<String>(), outline(children))
            }
        };
        nodes.iter().map(describe).collect()
    }

    fn check(cases: &[(&str, &str)]) {
        for (text, expected) in cases {
            assert_eq!(outline(&render(text)), *expected, "{text}");
        }
    }

    #[test]
    fn paths_keep_their_backslashes_and_escapes_lose_theirs() {
        check(&[
            (r"C:\Users\_me\*.txt", r"p{C:\Users\_me\*.txt}"),
            (r"In C:\*.txt", r"p{In C:\*.txt}"),
            (r"\\server\My Files\.git", r"p{\\server\My Files\.git}"),
            (r"C:\\Users\\me", r"p{C:\Users\me}"),
            (r"\*not slanted\*", "p{*not slanted*}"),
        ]);
    }

    #[test]
    fn commonmark_and_githubs_extensions_are_read() {
        check(&[
            ("*a **b** c*", "p{em{a strong{b} c}}"),
            ("snake_case_name", "p{snake_case_name}"),
            ("from ~5 to ~9, ~~not~~", "p{from ~5 to ~9, del{not}}"),
            ("[a](https://a.test/b_(c))", "p{a href=https://a.test/b_(c){a}}"),
            ("At https://a.test/b_c.", "p{At a href=https://a.test/b_c{https://a.test/b_c}.}"),
            ("Code:\n\n    a * b\n", "p{Code:}pre data-language={a * b}"),
            ("```rust,ignore\nopen", "pre data-language=rust{open}"),
            ("3. a\n4. [x] b", "ol start=3{li{p{a}}li class=done{p{b}}}"),
            (
                "a|b\n-|-:\n1<br>2|3",
                "table{tr{th{a}th class=right{b}}tr{td{1\n2}td class=right{3}}}",
            ),
        ]);
    }

    #[test]
    fn maths_is_told_from_prices_and_code() {
        let block = "math display=block{mi{a}mo{=}mi{b}}";
        check(&[
            (r"$x^2$ \(y\)", "p{math{msup{mi{x}mn{2}}} math{mi{y}}}"),
            ("$$\na\n=\nb\n$$", block),
            ("\\[\na\n=\nb\n\\]", block),
            ("```\n\\[\na\n\\]\n```", "pre data-language={\\[\na\n\\]}"),
            ("$5 or $10", "p{$5 or $10}"),
            (r"$a < \text{<b>\&}$", "p{math{mi{a}mo{<}mtext{<b>&}}}"),
            (r"$\nonsense$", r"p{code title=This formula cannot be drawn{\nonsense}}"),
        ]);
    }

    #[test]
    fn the_commands_of_a_worked_answer_are_drawn() {
        let text = r"$$\begin{aligned} a &= \textcolor{red}{b} \\ &= \boxed{7} \end{aligned}$$";
        let drawn = outline(&render(text));
        assert!(drawn.contains("mtable") && drawn.contains("mn{7}"), "{drawn}");
    }

    #[test]
    fn nothing_can_run_or_load() {
        check(&[
            ("<script>a()</script>", "p{<script>a()</script>}"),
            ("a <img src=x>", "p{a <img src=x>}"),
            ("[a](JavaScript:b())", "p{span{a (JavaScript:b())}}"),
            ("[a](java&#115;cript:b)", "p{span{a (javascript:b)}}"),
            ("![](https://a.test/)", "p{a href=https://a.test/{https://a.test/}}"),
        ]);
    }

    #[test]
    fn deep_nesting_keeps_its_text_on_the_servers_stack() {
        let formula = format!("${}end{}$", "{".repeat(2040), "}".repeat(2040));
        let texts = [">".repeat(20_000) + "end", "*a ".repeat(5000) + "end" + &"*".repeat(5000)];
        let check = move || {
            assert!(texts.iter().all(|text| outline(&render(text)).contains("end")));
            assert!(outline(&render(&formula)).contains("end"));
        };
        std::thread::Builder::new().stack_size(16 << 20).spawn(check).unwrap().join().unwrap();
    }
}
