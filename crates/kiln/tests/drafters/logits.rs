//! A wrong drafter still gives right text, so its own logits are compared with its reference's.

use crate::{Case, DEPTH, Rig, open, run};
use kiln_models::fixtures::run::{logprobs, worst_gap};
use kiln_program::pick::{Edit, Pick, Picked};
use kiln_program::{
    Backend, Device, DraftHead, DraftKind, Error, KvFormat, Network, ProgramId, Result, Step,
    TokenId, Value,
};
use kiln_runtime::DeviceKind;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

/// The newest token in the first round. That round's last drafted token is made wrong, so the next
/// rounds start at 43 and 47.
const PROMPT: usize = 40;
const REPLY: usize = 12;
/// Every so many logits of a row are recorded.
const STRIDE: usize = 40;

/// Makes the model and its head pick the case's text, and notes the head's logits.
struct Steered {
    inner: Box<dyn Backend>,
    head: DraftHead,
    text: Vec<TokenId>,
    program: ProgramId,
    /// The index of the token that each output row of the latest step gives.
    picked: Vec<usize>,
    newest: Option<usize>,
    outstanding: VecDeque<(ProgramId, Vec<Pick>)>,
    rows: Arc<Mutex<Vec<Vec<f32>>>>,
}

impl Backend for Steered {
    fn runs_ahead(&self) -> bool {
        self.inner.runs_ahead()
    }

    fn forward(&mut self, program: ProgramId, step: &Step) -> Result<()> {
        let position = |row: &u32| step.positions[*row as usize][0] as usize;
        if program == ProgramId::DECODER {
            (self.picked, self.newest) =
                (step.outputs.iter().map(|it| position(it) + 1).collect(), None);
        } else {
            let newest = *self.newest.get_or_insert(position(&0));
            let first = if program == self.program { self.picked[0] } else { newest } + 1;
            self.picked = (first..).take(step.outputs.len()).collect();
        }
        self.program = program;
        self.inner.forward(program, step)
    }

    fn pick(&mut self, picks: &[Pick]) -> Result<()> {
        let steer = |&index: &usize| {
            let is_wrong = self.newest == Some(PROMPT) && index == PROMPT + DEPTH;
            let token = self.text.get(index).filter(|_| !is_wrong).copied().unwrap_or_default();
            let edits = vec![Edit { token, penalty: 1.0, offset: 1000.0 }];
            Pick { edits, return_logits: true, ..Pick::default() }
        };
        self.outstanding.push_back((self.program, picks.to_vec()));
        self.inner.pick(&self.picked.iter().map(steer).collect::<Vec<_>>())
    }

    fn wait(&mut self) -> Result<Picked<'_>> {
        let ((program, asked), picked) =
            (self.outstanding.pop_front().unwrap(), self.inner.wait()?);
        let vocabulary = picked.logits.len() / asked.len().max(1);
        for (pick, row) in asked.iter().zip(picked.logits.chunks(vocabulary.max(1))) {
            let mut row = row.to_vec();
            if program == self.head.program {
                row = row.into_iter().step_by(STRIDE).collect();
            } else if program != ProgramId::DECODER {
                // A selector's answer is its candidates' log-probabilities, the best first.
                pick.adjust(&mut row);
                row.sort_by(|left, right| right.total_cmp(left));
                row = logprobs(&row)[..pick.edits.len()].to_vec();
            } else {
                continue;
            }
            self.rows.lock().unwrap().push(row);
        }
        Ok(picked)
    }

    fn read(&mut self, program: ProgramId, value: Value) -> Result<Vec<f32>> {
        self.inner.read(program, value)
    }
}

/// The worst gap to the reference: after a prompt that parts from the text in its third page,
/// which for most models is a cold start, and then in a repeat.
pub fn worst_error(case: &Case, network: &Network, device: &dyn Device) -> f32 {
    let (rig, rows) = (Rig::new(network, KvFormat::F16), Arc::<Mutex<Vec<_>>>::default());
    let (head, drafter) = (network.draft_head.unwrap(), Box::new(rig.head()));
    let steered = Steered {
        inner: rig.load(device),
        head,
        text: case.tokens.clone(),
        program: ProgramId::DECODER,
        picked: Vec::new(),
        newest: None,
        outstanding: VecDeque::new(),
        rows: rows.clone(),
    };
    let engine = rig.start(Box::new(steered), vec![drafter]);
    run(&engine, &[&[&case.tokens[..35], &[TokenId(5); 40]].concat()], 1);
    // Where the model alone needs no snapshot, its head costs a hit one page.
    let needs_none = head.kind == DraftKind::Chained && network.states.len() == 1;
    let errors = [if needs_none { 16 } else { 0 }, 32].map(|expected| {
        let (cached, _) = run(&engine, &[&case.tokens[..PROMPT]], REPLY).remove(0);
        assert_eq!(cached, expected, "{}", case.name);
        let found = std::mem::take(&mut *rows.lock().unwrap());
        worst_gap(&found.concat(), &case.logits.concat())
    });
    assert_eq!(engine.stats().accepted_tokens, 2 * (3 * DEPTH as u64 - 1));
    errors[0].max(errors[1])
}

#[track_caller]
fn assert_match(cases: &[Case], device: &dyn Device, tolerance: f32) {
    let check = |case: &Case| {
        let error = worst_error(case, &case.networks()[1], device);
        println!("{}: {error}", case.name);
        (error.is_nan() || error > tolerance).then(|| format!("{} is off by {error}\n", case.name))
    };
    let failures: String = cases.iter().filter_map(check).collect();
    assert!(failures.is_empty(), "{failures}");
}

/// The logits have a deviation of about 1, and were recorded to four places.
pub const IN_F32: f32 = 0.001;

#[test]
fn every_drafter_matches_its_reference() {
    assert_match(&Case::all(), &*open(DeviceKind::Reference).unwrap(), IN_F32);
}

/// Its cache is f16.
#[test]
fn every_drafter_matches_its_reference_on_the_cpu() {
    assert_match(&Case::all(), &*open(DeviceKind::Cpu).unwrap(), 0.01);
}

/// Its operands are f16 too. Compiling kernels is slow, so each kind runs once.
#[test]
fn each_kind_matches_its_reference_on_a_gpu() {
    let cases = ["qwen3_5_mtp", "gemma4_moe_assistant", "dflash2"].map(Case::named);
    match open(DeviceKind::Gpu) {
        Err(Error::Unsupported(cause)) if std::env::var_os("KILN_REQUIRE_GPU").is_none() => {
            eprintln!("skipped: {cause}");
        }
        device => assert_match(&cases, &*device.unwrap(), 0.02),
    }
}
