//! Finds the keywords, strings and comments in a block of code.
//!
//! A language's patterns are compiled on first use and take megabytes. They are kept in the memory
//! for requests, and only while code keeps coming.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kiln_runtime::{Charge, metered};
use syntect::easy::ScopeRangeIterator;
use syntect::parsing::{ParseState, Scope, ScopeStack, SyntaxSet};
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::body::RequestMemory;
use crate::error::{Result, too_large};

const GRAMMAR_BYTES: usize = 80 << 20;
const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// What is left of a block after this time, or from a line of this length on, stays plain.
const MAX_TIME: Duration = Duration::from_secs(10);
const MAX_LINE_BYTES: usize = 2000;
const MAX_SPANS: usize = 20_000;

/// TextMate's scopes, and the page's class for each. The first that fits the innermost scope wins.
const CLASSES: [(&str, &str); 15] = [
    ("comment", "comment"),
    ("string", "string"),
    ("constant", "constant"),
    ("keyword.operator", ""),
    ("keyword", "keyword"),
    ("storage", "keyword"),
    ("entity.name.tag", "keyword"),
    ("entity.name", "name"),
    ("entity.other.attribute-name", "name"),
    ("variable.function", "name"),
    ("support.function", "name"),
    ("support.type", "constant"),
    ("markup.heading", "keyword"),
    ("markup.inserted", "string"),
    ("markup.deleted", "deleted"),
];

/// A class, which may be empty, and its text.
pub type Span = (&'static str, String);

#[derive(Default)]
pub struct Highlighter(Arc<Mutex<Option<Grammars>>>);

struct Grammars {
    syntaxes: Option<SyntaxSet>,
    bytes: isize,
    used: Instant,
    _room: Charge,
}

/// The grammars, which serve one request at a time.
pub struct Borrowed(OwnedMutexGuard<Option<Grammars>>);

impl Highlighter {
    pub async fn borrow(&self, memory: &RequestMemory) -> Result<Borrowed> {
        let mut grammars = self.0.clone().lock_owned().await;
        if grammars.is_none() {
            let account = memory.empty_account();
            // Colours must not crowd out the requests for models.
            if account.limit() < 2 * GRAMMAR_BYTES as u64 {
                return Err(too_large("the memory ceiling leaves no room to colour code".into()));
            }
            let _room = account.charge(GRAMMAR_BYTES)?;
            *grammars = Some(Grammars { syntaxes: None, bytes: 0, used: Instant::now(), _room });
            tokio::spawn(drop_when_idle(self.0.clone()));
        }
        Ok(Borrowed(grammars))
    }
}

async fn drop_when_idle(grammars: Arc<Mutex<Option<Grammars>>>) {
    loop {
        tokio::time::sleep(KEEP_ALIVE).await;
        if grammars.lock().await.take_if(|it| it.used.elapsed() >= KEEP_ALIVE).is_some() {
            return;
        }
    }
}

impl Borrowed {
    /// The spans' texts add up to the start of `code`, and as a rule to all of it.
    pub fn spans(&mut self, language: &str, code: &str) -> Vec<Span> {
        let grammars = self.0.as_mut().expect("they are made before they are lent");
        let was_fresh = grammars.syntaxes.is_none();
        let mut spans = grammars.spans(language, code);
        // Other languages may have taken the room.
        if grammars.syntaxes.is_none() && !was_fresh {
            spans = grammars.spans(language, code);
        }
        spans
    }
}

impl Grammars {
    /// Forgets the compiled patterns if they outgrow their room.
    fn spans(&mut self, language: &str, code: &str) -> Vec<Span> {
        let began = Instant::now();
        let load = || self.syntaxes.take().unwrap_or_else(two_face::syntax::extra_newlines);
        let (syntaxes, loaded_bytes) = metered(load);
        self.bytes += loaded_bytes;
        let mut spans = Vec::new();
        if let Some(syntax) = syntaxes.find_syntax_by_token(usual_name(&language.to_lowercase())) {
            let mut reader = Reader::new(ParseState::new(syntax));
            for line in code.split_inclusive('\n').take_while(|it| it.len() <= MAX_LINE_BYTES) {
                let (read, bytes) = metered(|| reader.read(line, &syntaxes, &mut spans));
                self.bytes += bytes;
                let is_spent = began.elapsed() > MAX_TIME || spans.len() > MAX_SPANS;
                if read.is_none() || is_spent || self.is_full() {
                    break;
                }
            }
        }
        if self.is_full() {
            self.bytes = 0;
        } else {
            self.syntaxes = Some(syntaxes);
        }
        self.used = Instant::now();
        spans
    }

    /// A quarter is left for what the next line may compile.
    fn is_full(&self) -> bool {
        self.bytes > (GRAMMAR_BYTES / 4 * 3) as isize
    }
}

/// The grammars go by name or by file extension, and models also use these.
fn usual_name(language: &str) -> &str {
    match language {
        "shell" | "console" => "bash",
        "csharp" => "cs",
        "golang" => "go",
        // TypeScript's own patterns would outgrow the room.
        "jsx" | "ts" | "tsx" | "typescript" => "js",
        "jsonc" => "json",
        "objc" => "objective-c",
        other => other,
    }
}

struct Reader {
    state: ParseState,
    stack: ScopeStack,
    classes: Vec<(Scope, &'static str)>,
}

impl Reader {
    fn new(state: ParseState) -> Self {
        let parse = |(scope, class)| (Scope::new(scope).expect("the scopes are fixed"), class);
        Self { state, stack: ScopeStack::new(), classes: CLASSES.map(parse).into() }
    }

    fn read(&mut self, line: &str, syntaxes: &SyntaxSet, spans: &mut Vec<Span>) -> Option<()> {
        let changes = self.state.parse_line(line, syntaxes).ok()?;
        for (range, change) in ScopeRangeIterator::new(&changes, line) {
            self.stack.apply(change).ok()?;
            let (class, text) = (self.class(), line.get(range)?);
            match spans.last_mut() {
                Some((last, joined)) if *last == class => *joined += text,
                _ if text.is_empty() => {}
                _ => spans.push((class, text.into())),
            }
        }
        Some(())
    }

    fn class(&self) -> &'static str {
        let known = |scope: &Scope| self.classes.iter().find(|(own, _)| own.is_prefix_of(*scope));
        self.stack.as_slice().iter().rev().find_map(known).map_or("", |&(_, class)| class)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    #[tokio::test]
    async fn code_is_coloured_and_keeps_every_byte() {
        let memory = RequestMemory::new(&Options::default());
        let mut grammars = Highlighter::default().borrow(&memory).await.unwrap();
        let code = "def f():\n\treturn \"é\"  # it's";
        let spans = grammars.spans("Python", code);
        assert_eq!(spans.iter().map(|(_, text)| &**text).collect::<String>(), code);
        for (class, text) in [("keyword", "def"), ("string", "\"é\""), ("comment", "# it's")] {
            assert!(spans.contains(&(class, text.into())), "{spans:?}");
        }
        for alias in ["shell", "csharp", "golang", "jsx", "jsonc", "objc"] {
            assert!(!grammars.spans(alias, "1").is_empty(), "{alias}");
        }
        assert_eq!(grammars.spans("no such language", code), []);
    }

    #[tokio::test]
    async fn a_tight_ceiling_leaves_code_plain() {
        let memory = RequestMemory::new(&Options { memory_ceiling: Some(0), ..Options::default() });
        assert!(Highlighter::default().borrow(&memory).await.is_err());
    }
}
