//! Translates llama.cpp's GBNF into Lark.
//!
//! A rule that never leads back to itself becomes a terminal, which the lexer matches by itself.

use std::collections::{HashMap, HashSet};

use super::lark::Expression;

const MAX_DEPTH: usize = 100;

/// A rule's body, in Lark already but for the names of other rules.
enum Piece<'a> {
    Lark(String),
    Name(&'a str),
}

pub(crate) fn to_lark(grammar: &str) -> Expression {
    let mut source = Source { whole: grammar, rest: grammar.trim_start_matches('\u{feff}') };
    let mut rules: Vec<(&str, Vec<Piece>)> = Vec::new();
    while source.skip_space() {
        let name = source.rule_head().ok_or_else(|| source.fault("expected `name ::=`"))?;
        let mut body = Vec::new();
        source.alternatives(&mut body, 0)?;
        if source.rest.starts_with(')') {
            return Err(source.fault("this `)` closes nothing"));
        }
        rules.push((name, body));
    }
    // As in llama.cpp, the last definition of a name counts.
    let index: HashMap<&str, usize> = rules.iter().map(|rule| rule.0).zip(0..).collect();
    let find =
        |name: &str| index.get(name).copied().ok_or(format!("the rule `{name}` is not defined"));
    let uses = rules.iter().map(|(_, body)| {
        let names = body
            .iter()
            .filter_map(|it| if let Piece::Name(name) = it { Some(*name) } else { None });
        names.map(find).collect::<Result<HashSet<usize>, _>>()
    });
    let is_terminal = without_recursion(uses.collect::<Result<_, _>>()?);
    let name =
        |rule: usize| if is_terminal[rule] { format!("T{rule}") } else { format!("r{rule}") };

    let mut lark = format!("start: {}\n", name(find("root")?));
    for (rule, (_, body)) in rules.iter().enumerate() {
        lark += &format!("{}:", name(rule));
        for piece in body {
            match piece {
                Piece::Lark(text) => lark += text,
                Piece::Name(used) => lark += &format!(" {}", name(index[used])),
            }
        }
        lark.push('\n');
    }
    Ok(lark)
}

/// For each rule, given the rules that each uses: whether it leads to no cycle.
fn without_recursion(uses: Vec<HashSet<usize>>) -> Vec<bool> {
    let mut users = vec![Vec::new(); uses.len()];
    for (user, used) in uses.iter().enumerate() {
        used.iter().for_each(|&rule| users[rule].push(user));
    }
    let mut waiting: Vec<usize> = uses.iter().map(HashSet::len).collect();
    let mut ready: Vec<usize> = (0..uses.len()).filter(|&rule| waiting[rule] == 0).collect();
    while let Some(rule) = ready.pop() {
        for &user in &users[rule] {
            waiting[user] -= 1;
            ready.extend((waiting[user] == 0).then_some(user));
        }
    }
    waiting.into_iter().map(|count| count == 0).collect()
}

#[derive(Clone, Copy)]
struct Source<'a> {
    whole: &'a str,
    rest: &'a str,
}

impl<'a> Source<'a> {
    fn fault(&self, what: &str) -> String {
        let line = 1 + self.whole[..self.whole.len() - self.rest.len()].matches('\n').count();
        format!("line {line} of the GBNF grammar: {what}")
    }

    /// Skips comments too, and says whether anything is left.
    fn skip_space(&mut self) -> bool {
        self.rest = self.rest.trim_start();
        while self.eat("#") {
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest).trim_start();
        }
        !self.rest.is_empty()
    }

    fn eat(&mut self, literal: &str) -> bool {
        self.rest.strip_prefix(literal).map(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, accept: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) =
            self.rest.split_at(self.rest.find(|it| !accept(it)).unwrap_or(self.rest.len()));
        taken
    }

    fn name(&mut self) -> &'a str {
        self.take_while(|next| next.is_ascii_alphanumeric() || "-_".contains(next))
    }

    fn rule_head(&mut self) -> Option<&'a str> {
        let name = self.name();
        self.skip_space();
        (!name.is_empty() && self.eat("::=")).then_some(name)
    }

    /// Reads up to a `)`, the next rule or the end.
    fn alternatives(&mut self, body: &mut Vec<Piece<'a>>, depth: usize) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err(self.fault("it is nested too deeply"));
        }
        let mut is_empty = true;
        loop {
            let is_over =
                !self.skip_space() || self.rest.starts_with(')') || { *self }.rule_head().is_some();
            if is_over || self.rest.starts_with('|') {
                body.extend(is_empty.then(|| Piece::Lark(" \"\"".into())));
                if is_over {
                    return Ok(());
                }
                self.eat("|");
                body.push(Piece::Lark(" |".into()));
                is_empty = true;
            } else {
                self.item(body, depth)?;
                is_empty = false;
            }
        }
    }

    fn item(&mut self, body: &mut Vec<Piece<'a>>, depth: usize) -> Result<(), String> {
        let start = body.len();
        if self.eat("(") {
            body.push(Piece::Lark(" (".into()));
            self.alternatives(body, depth + 1)?;
            if !self.eat(")") {
                return Err(self.fault("a `(` is not closed"));
            }
            body.push(Piece::Lark(" )".into()));
        } else if self.eat("\"") {
            let mut text = String::new();
            while !self.eat("\"") {
                text.push(self.character()?);
            }
            body.push(Piece::Lark(format!(" {}", super::lark::quoted(&text))));
        } else if self.eat("[") {
            body.push(Piece::Lark(format!(" /[{}]/", self.class()?)));
        } else if self.eat(".") {
            body.push(Piece::Lark(" /(?s:.)/".into()));
        } else {
            match self.name() {
                "" if self.rest.starts_with(['<', '!']) => {
                    return Err(self.fault("tokens such as `<[1]>` are not supported"));
                }
                "" => return Err(self.fault("expected a name, a string, a class or a group")),
                name => body.push(Piece::Name(name)),
            }
        }
        for count in 0.. {
            let Some(repetition) = self.repetition()? else { break };
            if count > MAX_DEPTH {
                return Err(self.fault("it is nested too deeply"));
            }
            body.insert(start, Piece::Lark(" (".into()));
            body.push(Piece::Lark(format!(" ){repetition}")));
        }
        Ok(())
    }

    fn repetition(&mut self) -> Result<Option<String>, String> {
        self.skip_space();
        if let Some(sign) = ["*", "+", "?"].into_iter().find(|sign| self.eat(sign)) {
            return Ok(Some(sign.into()));
        }
        if !self.eat("{") {
            return Ok(None);
        }
        let bounds = self.take_while(|next| next.is_ascii_digit() || ", ".contains(next));
        if !self.eat("}") {
            return Err(self.fault("expected `{m}`, `{m,}` or `{m,n}`"));
        }
        Ok(Some(format!("{{{}}}", bounds.replace(' ', ""))))
    }

    /// The inside of a regular expression's class.
    fn class(&mut self) -> Expression {
        let mut class = String::from(if self.eat("^") { "^" } else { "" });
        while !self.eat("]") {
            class += &format!("\\x{{{:x}}}", u32::from(self.character()?));
            if !self.rest.starts_with("-]") && self.eat("-") {
                class += &format!("-\\x{{{:x}}}", u32::from(self.character()?));
            }
        }
        Ok(class)
    }

    fn next(&mut self) -> Result<char, String> {
        let next = self
            .rest
            .chars()
            .next()
            .ok_or_else(|| self.fault("a string or class is not closed"))?;
        self.rest = &self.rest[next.len_utf8()..];
        Ok(next)
    }

    fn character(&mut self) -> Result<char, String> {
        if !self.eat("\\") {
            return self.next();
        }
        let digits = match self.next()? {
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            same if same.is_ascii_punctuation() => return Ok(same),
            other => return Err(self.fault(&format!("`\\{other}` is no escape"))),
        };
        let code = self.rest.get(..digits).and_then(|hex| u32::from_str_radix(hex, 16).ok());
        let character = code.and_then(char::from_u32).ok_or_else(|| self.fault("a bad escape"))?;
        self.rest = &self.rest[digits..];
        Ok(character)
    }
}
