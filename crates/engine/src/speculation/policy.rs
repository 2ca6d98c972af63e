//! Decides which drafter serves each request, and with how many tokens: whatever makes the most
//! tokens in a second, which may be to draft nothing.

use super::chances::Chances;
use super::prices::Prices;
use super::{BreakEven, Draft, Drafter};
use crate::scheduler::{Scheduler, Task};
use crate::{DraftLength, GumbelMax, Options, RequestId};
use kiln_program::{Backend, MAX_TENTATIVE, Network, Random, Result, Token};
use std::collections::BTreeMap;
use std::time::Instant;

pub(crate) struct Speculation {
    drafters: Vec<(Box<dyn Drafter>, Chances)>,
    prices: Prices,
    options: Options,
    vocabulary: usize,
    /// Which drafter made each request's latest draft.
    authors: BTreeMap<RequestId, usize>,
    /// When the step before was settled, moved on by the time that drafting has taken since.
    step_began: Option<Instant>,
    /// For [`Options::simulated_acceptance`].
    random: Random,
}

/// What one request would draft.
struct Choice {
    request: RequestId,
    drafter: usize,
    length: usize,
    chances: [f32; MAX_TENTATIVE],
}

impl Speculation {
    /// `None` with no drafters.
    pub fn new(
        drafters: Vec<Box<dyn Drafter>>,
        network: &Network,
        options: Options,
        runs_ahead: bool,
    ) -> Option<Self> {
        let with_chances = |drafter: Box<dyn Drafter>| {
            let chances = Chances::new(drafter.pass_cost() > 0.0);
            (drafter, chances)
        };
        (!drafters.is_empty()).then(|| Self {
            drafters: drafters.into_iter().map(with_chances).collect(),
            prices: Prices::new(network, runs_ahead),
            options,
            vocabulary: network.vocabulary(),
            authors: BTreeMap::new(),
            step_began: None,
            random: Random::new(0),
        })
    }

    /// Whether some task would draft, judging by the tokens known so far. Until then, steps can
    /// go on overlapping.
    pub fn is_promising(&mut self, scheduler: &Scheduler) -> bool {
        !self.choose(scheduler).is_empty()
    }

    /// Drafts for the next step. No step may be unsettled. Returns whether a pick is left
    /// outstanding on the target.
    pub fn propose(
        &mut self,
        scheduler: &mut Scheduler,
        target: &mut dyn Backend,
        gumbel_max_of: impl Fn(RequestId) -> GumbelMax,
    ) -> Result<bool> {
        let (choices, load) = (self.choose(scheduler), scheduler.running());
        if choices.is_empty() {
            return Ok(false);
        }
        let drafted: usize = choices.iter().map(|choice| choice.length).sum();
        let (rate, spare) = (self.rate(&choices, load), scheduler.spare_rows() - drafted);
        // While a step is bound by memory its first rows are nearly free, and later ones are not.
        let step = |length| self.prices.step(load, length * choices.len());
        let rows = std::array::from_fn(|position| {
            (step(position + 1) - step(position)).max(0.0) * rate / choices.len() as f32
        });
        let (is_fixed, mut left_a_pick) = (self.is_fixed(), false);
        for (index, (drafter, chances)) in self.drafters.iter_mut().enumerate() {
            let own = || choices.iter().filter(|choice| choice.drafter == index);
            let site = |it: &Choice| {
                drafter.runs_on_target().then(|| scheduler.site(it.request, it.length))?
            };
            let sites: Vec<_> = own().map(site).collect();
            let pass = self.prices.pass(load, index, drafter.pass_cost());
            let break_even = BreakEven { rows, pass: pass * rate / choices.len() as f32 };
            let break_even = Some(break_even).filter(|_| drafter.stops_itself() && !is_fixed);
            let leeway = break_even.map_or(0, |_| spare / choices.len());
            let draft = |(&Choice { request, length, .. }, site)| {
                let task = scheduler.task(request)?;
                Some(Draft {
                    request,
                    history: task.tokens(),
                    content: task.content(),
                    prompt_length: task.prompt_length(),
                    gumbel_max: gumbel_max_of(request),
                    wanted: (length + leeway).min(longest_draft(task)),
                    break_even,
                    site,
                    tokens: Vec::new(),
                    last_pick: None,
                })
            };
            let mut drafts: Vec<_> = own().zip(sites).filter_map(draft).collect();
            if drafts.is_empty() {
                continue;
            }
            let started = Instant::now();
            drafter.draft(target, &mut drafts)?;
            let time = started.elapsed();
            self.step_began = self.step_began.map(|began| began + time);
            left_a_pick |= drafts.iter().any(|draft| draft.last_pick.is_some());
            let length = |draft: &Draft| draft.tokens.len() + draft.last_pick.iter().len();
            let passes = drafts.iter().map(|draft| drafter.passes(length(draft))).max();
            if let Some(time) = passes.and_then(|passes| time.checked_div(passes as u32)) {
                self.prices.time_pass(load, index, time);
            }
            let checked =
                |draft: Draft| (draft.request, draft.wanted, usable(draft, self.vocabulary));
            for (request, wanted, tokens) in drafts.into_iter().map(checked).collect::<Vec<_>>() {
                // A first token that the drafter itself threw away has cost a pass too.
                if wanted == 0 {
                    chances.record(request, 1, 0);
                }
                self.authors.insert(request, index);
                scheduler.propose(request, tokens);
            }
        }
        Ok(left_a_pick)
    }

    /// Whether a drafted token passes, if that is not for the model to say.
    pub fn simulate(&mut self) -> Option<bool> {
        self.options.simulated_acceptance.map(|percent| self.random.below(100) < percent.into())
    }

    pub fn record(&mut self, request: RequestId, drafted: usize, accepted: usize) {
        if let Some(author) = self.authors.remove(&request).filter(|_| drafted > 0) {
            self.drafters[author].1.record(request, drafted, accepted);
        }
    }

    /// A step has been settled. If it only decoded, `rows` are its sequences and drafted tokens.
    pub fn time_step(&mut self, rows: Option<[usize; 2]>) {
        let began = self.step_began.replace(Instant::now());
        if let (Some(began), Some([sequences, drafted])) = (began, rows)
            && self.options.draft_length == DraftLength::Measured
        {
            self.prices.time_step(sequences, drafted, began.elapsed());
        }
    }

    /// The engine waits for work, which is no part of the next step's time.
    pub fn rest(&mut self) {
        self.step_began = None;
    }

    pub fn drafters(&mut self) -> impl Iterator<Item = &mut Box<dyn Drafter>> {
        self.drafters.iter_mut().map(|(drafter, _)| drafter)
    }

    pub fn forget(&mut self, request: RequestId) {
        self.authors.remove(&request);
        for (drafter, chances) in &mut self.drafters {
            drafter.forget(request);
            chances.forget(request);
        }
    }

    fn is_fixed(&self) -> bool {
        matches!(self.options.draft_length, DraftLength::Fixed(_))
    }

    fn choose(&mut self, scheduler: &Scheduler) -> Vec<Choice> {
        let load = scheduler.running();
        let must_time = self.options.draft_length == DraftLength::Measured
            && load > 0
            && scheduler.decoding().count() == load
            && !self.prices.knows_plain_step(load);
        if must_time {
            return Vec::new();
        }
        let mut choices: Vec<_> =
            scheduler.decoding().filter_map(|task| self.best_for(task, load)).collect();
        keep_likeliest(&mut choices, scheduler.spare_rows());
        if !choices.is_empty()
            && !self.is_fixed()
            && self.rate(&choices, load) <= self.rate(&[], load)
        {
            choices.clear();
        }
        choices
    }

    /// The draft that would be best if every sequence did as this one does.
    fn best_for(&mut self, task: &Task, load: usize) -> Option<Choice> {
        let (request, history) = (task.id, task.tokens());
        let most = longest_draft(task);
        let (mut best, mut best_rate) = (None, self.prices.step(load, 0).recip());
        for index in 0..self.drafters.len() {
            let (drafter, chances) = &mut self.drafters[index];
            let chances = chances.of(request, drafter.confidence(request, history), history.len());
            let choice = |length| Some(Choice { request, drafter: index, length, chances });
            if let DraftLength::Fixed(length) = self.options.draft_length {
                if chances[0] > best.as_ref().map_or(0.0, |best: &Choice| best.chances[0]) {
                    best = choice(length.min(most));
                }
                continue;
            }
            let mut tokens = 1.0;
            for (length, chance) in (1..=most).zip(chances).take_while(|&(_, it)| it > 0.0) {
                tokens += chance;
                let time =
                    self.prices.step(load, load * length) + self.drafting(index, length, load);
                if tokens / time > best_rate {
                    (best, best_rate) = (choice(length), tokens / time);
                }
            }
        }
        best
    }

    /// The tokens that a step with these drafts is expected to make, over its price.
    fn rate(&self, choices: &[Choice], load: usize) -> f32 {
        let accepted: f32 = choices.iter().flat_map(|it| &it.chances[..it.length]).sum();
        let drafting = (0..self.drafters.len()).map(|index| {
            let own = choices.iter().filter(|choice| choice.drafter == index);
            self.drafting(index, own.map(|choice| choice.length).max().unwrap_or(0), load)
        });
        let drafted = choices.iter().map(|choice| choice.length).sum();
        (load as f32 + accepted) / (self.prices.step(load, drafted) + drafting.sum::<f32>())
    }

    fn drafting(&self, index: usize, length: usize, load: usize) -> f32 {
        let (drafter, _) = &self.drafters[index];
        drafter.passes(length) as f32 * self.prices.pass(load, index, drafter.pass_cost())
    }
}

fn longest_draft(task: &Task) -> usize {
    MAX_TENTATIVE.min(task.tokens_left().saturating_sub(1))
}

/// As many of a draft's tokens as were wanted, up to the first that the model does not have.
fn usable(Draft { wanted, tokens, last_pick, .. }: Draft, vocabulary: usize) -> Vec<Token> {
    let all = tokens.into_iter().map(Token::Known).chain(last_pick.map(Token::Picked));
    let is_foreign = |token: &Token| matches!(token, Token::Known(id) if id.index() >= vocabulary);
    all.take_while(|token| !is_foreign(token)).take(wanted).collect()
}

/// Cuts the least likely tokens until there are at most so many, and drops the empty drafts.
fn keep_likeliest(choices: &mut Vec<Choice>, most: usize) {
    let drafted: usize = choices.iter().map(|choice| choice.length).sum();
    for _ in most..drafted {
        let last = |choice: &Choice| choice.chances[choice.length - 1];
        let drafting = choices.iter_mut().filter(|choice| choice.length > 0);
        if let Some(weakest) = drafting.min_by(|left, right| last(left).total_cmp(&last(right))) {
            weakest.length -= 1;
        }
    }
    choices.retain(|choice| choice.length > 0);
}
