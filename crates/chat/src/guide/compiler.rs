//! Compiles grammars against a model's vocabulary within a time limit, and keeps the latest.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use llguidance::Matcher;

use super::answer;
use crate::grammar::{HeldTool, Hold, Vocabulary};
use crate::plan::Plan;
use crate::{Error, ReplyPlan, Result, Tool};

const TIME_LIMIT: Duration = Duration::from_millis(1500);
/// The compiler cannot be interrupted, so one past its time limit runs on until its own limits
/// stop it. Past this many, new grammars are refused.
const MAX_OVERDUE: usize = 4;
/// The compiler recurses over a grammar's nesting. Only the pages that it touches are used.
const STACK_BYTES: usize = 256 << 20;
const MAX_REASON_CHARACTERS: usize = 400;
/// An agent and its subagents send a few sets of tools, over and over.
const KEPT_GRAMMARS: usize = 4;

/// A grammar at its start, which any number of replies share.
#[derive(Clone)]
pub(super) struct Compiled(Arc<Mutex<Matcher>>);

impl Compiled {
    /// A plain clone would share its lexer, and the lock around it.
    pub fn matcher(&self) -> Matcher {
        lock(&self.0).deep_clone()
    }
}

pub(super) struct Compiler {
    pub vocabulary: Vocabulary,
    /// The most recently used first.
    kept: Mutex<VecDeque<(Subject, Compiled)>>,
    overdue: AtomicUsize,
}

/// What a grammar is compiled for.
#[derive(Clone)]
struct Subject {
    plan: ReplyPlan,
    /// What the tools that are not strict are held to.
    hold: Hold,
}

impl Compiler {
    pub fn new(vocabulary: Vocabulary) -> Self {
        Self { vocabulary, kept: Mutex::default(), overdue: AtomicUsize::new(0) }
    }

    /// `None` if the grammar would only have been a help, and cannot be had.
    pub fn compile(self: &Arc<Self>, plan: &ReplyPlan) -> Result<Option<Compiled>> {
        let is_free = plan.0.free_calls && !plan.0.is_enforced();
        let subject = |hold| Subject { plan: plan.clone(), hold };
        let mut compiled = self.find(subject(if is_free { Hold::NameOnly } else { Hold::Lenient }));
        if let Err(error) = &compiled
            && !is_free
            && plan.0.tools.iter().any(|tool| !tool.strict)
            && matches!(error, Error::Request { field: "tools", .. })
            && let Ok(names) = self.find(subject(Hold::NameOnly))
        {
            tracing::info!("left free: the arguments of every tool that is not strict");
            compiled = Ok(names);
        }
        match compiled {
            Err(_) if !plan.0.is_enforced() && plan.0.tools.iter().all(|tool| !tool.strict) => {
                tracing::info!("left free: tool calls, for which no grammar could be compiled");
                Ok(None)
            }
            compiled => compiled.map(Some),
        }
    }

    fn find(self: &Arc<Self>, subject: Subject) -> Result<Compiled> {
        let mut kept = lock(&self.kept);
        let found = kept.iter().position(|(other, _)| {
            other.hold == subject.hold && other.plan.0.has_grammar_of(&subject.plan.0)
        });
        if let Some(entry) = found.and_then(|index| kept.remove(index)) {
            kept.push_front(entry);
            return Ok(kept[0].1.clone());
        }
        drop(kept);
        self.compile_in_time(subject)
    }

    fn compile_in_time(self: &Arc<Self>, subject: Subject) -> Result<Compiled> {
        let field = answer::field(&subject.plan.0);
        let refuse = |reason: String| Error::request(field, reason);
        self.vocabulary.factory().map_err(refuse)?;
        if self.overdue.load(Ordering::Relaxed) >= MAX_OVERDUE {
            return Err(refuse("too many slow grammars are being compiled; try again".into()));
        }
        // With no buffer, a send fails exactly when the request has stopped waiting.
        let (sender, receiver) = mpsc::sync_channel(0);
        let compiler = self.clone();
        let work = move || {
            let compiled = compiler.compile_now(&subject).map(|it| Compiled(Arc::new(it.into())));
            // One that comes too late still serves the next request.
            if let Ok(compiled) = &compiled {
                let mut kept = lock(&compiler.kept);
                kept.push_front((subject, compiled.clone()));
                kept.truncate(KEPT_GRAMMARS);
            }
            if sender.send(compiled).is_err() {
                compiler.overdue.fetch_sub(1, Ordering::Relaxed);
            }
        };
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        thread.spawn(work).map_err(|error| refuse(error.to_string()))?;
        match receiver.recv_timeout(TIME_LIMIT) {
            Ok(compiled) => compiled,
            Err(mpsc::RecvTimeoutError::Timeout) => {
                self.overdue.fetch_add(1, Ordering::Relaxed);
                Err(refuse(format!("it takes over {TIME_LIMIT:?} to compile; make it simpler")))
            }
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                Err(refuse("it cannot be compiled".into()))
            }
        }
    }

    fn compile_now(&self, subject: &Subject) -> Result<Matcher> {
        let plan = &*subject.plan.0;
        let hold = |tool: &Tool| if tool.strict { Hold::Strict } else { subject.hold };
        let mut tools: Vec<_> = plan.tools.iter().map(|it| HeldTool::new(it, hold(it))).collect();
        let matcher = self.matcher(plan, &tools).or_else(|error| {
            if !matches!(error, Error::Request { field: "tools", .. }) {
                return Err(error);
            }
            // One tool's schema should not cost the others theirs.
            for (held, tool) in tools.iter_mut().zip(&plan.tools) {
                if held.hold == Hold::Lenient
                    && self.matcher(plan, std::slice::from_ref(held)).is_err()
                {
                    tracing::info!("left free in the schema of the tool {}: all of it", tool.name);
                    *held = HeldTool::new(tool, Hold::NameOnly);
                }
            }
            self.matcher(plan, &tools)
        })?;
        for tool in tools.iter().filter(|tool| !tool.left_free.is_empty()) {
            tracing::info!("left free in the schema of the tool {}: {}", tool.name, tool.left_free);
        }
        Ok(matcher)
    }

    fn matcher(&self, plan: &Plan, tools: &[HeldTool]) -> Result<Matcher> {
        let field = answer::field(plan);
        let grammar = answer::grammar(plan, tools, &self.vocabulary)?;
        let factory = self.vocabulary.factory().map_err(|reason| grammar_error(field, reason))?;
        let matcher = Matcher::new(factory.create_parser(grammar));
        // A grammar that nothing can meet shows in the answer's first mask: find that out now.
        let mut trial = matcher.clone();
        if plan.is_enforced() && plan.starts_in_thinking() {
            trial
                .consume_token(self.vocabulary.thought_token())
                .map_err(|error| grammar_error(field, error))?;
        }
        trial.compute_mask_or_eos().map_err(|error| grammar_error(field, error))?;
        Ok(matcher)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// llguidance follows its reason with the grammar's text, which the request did not write.
pub(super) fn grammar_error(field: &'static str, error: impl ToString) -> Error {
    let text = error.to_string();
    let text = text.split_once("failed to compile JSON schema: ").map_or(&*text, |(_, why)| why);
    let is_listing = |line: &&str| {
        line.split_once('|').is_some_and(|(number, _)| {
            number.chars().all(|character| character == ' ' || character.is_ascii_digit())
        })
    };
    let lines: Vec<&str> =
        text.lines().take_while(|line| !is_listing(line)).map(str::trim).collect();
    let reason: String = lines.join(" ").chars().take(MAX_REASON_CHARACTERS).collect();
    Error::request(field, format!("it cannot be enforced: {}", reason.trim_end()))
}
