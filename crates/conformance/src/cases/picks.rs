//! Choosing tokens. The logits are inputs, so every backend must choose the very same ones.

use super::Table;
use crate::rig::{Rig, span};
use crate::{Sensitivity::Exact, Size, Trial};
use kiln_program::op::{Embed, EmbedIndex};
use kiln_program::pick::{BANNED, Edit, Pick, Sampling, noise_key};
use kiln_program::{
    FloatType, Format, Matrix, NetworkBuilder, Random, Result, Space, Token, TokenId,
};

pub fn add(table: &mut Table) {
    for (size, vocabulary) in [(Size::Small, 37), (Size::Small, 5003), (Size::Real, 262_144)] {
        // From nearly flat, as random weights give, to a few tokens holding most of the mass.
        for deviation in [0.5, 4.0] {
            let name = format!("pick from {vocabulary} at {deviation}");
            table.add(name, size, Exact, move || picks(vocabulary, deviation));
        }
        let name = format!("pick from {vocabulary} that are not all finite");
        table.add(name, size, Exact, move || not_finite(vocabulary));
    }
    table.add(
        "pick that is not finite, as the next token",
        Size::Small,
        Exact,
        not_finite_as_token,
    );
}

/// One for each kind of pick.
const ROWS: usize = 14;

/// Every other row has one bad logit, which may be masked or edited.
fn not_finite(vocabulary: usize) -> Result<Trial> {
    let (mut rig, mut random) = (rig(vocabulary)?, Random::new(1));
    for (round, bad) in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -f32::NAN].iter().enumerate() {
        let logits = &mut rig.step(&[span(0, 0, ROWS)]).inputs[0];
        for row in logits.chunks_mut(vocabulary).skip(round % 2).step_by(2) {
            row[[20, vocabulary - 1, random.below(vocabulary)][random.below(3)]] = *bad;
        }
        let picks = (0..ROWS).map(|row| {
            (row as u32, Pick { return_logits: false, ..pick(row, vocabulary, &mut random) })
        });
        rig.pick(picks.collect::<Vec<_>>());
    }
    Ok(rig.finish())
}

/// It is embedded like some token, so that no row of an earlier step stands in for it.
fn not_finite_as_token() -> Result<Trial> {
    const VOCABULARY: usize = 37;
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let table = Matrix::random("embedding", [VOCABULARY, 32], Format::Float(FloatType::F16), 1.0)?;
    let embedded = p.push(Embed { table, index: EmbedIndex::Token, scale: 1.0 })?;
    p.keep(embedded);
    let input = p.input(Space::Step, VOCABULARY);
    let logits = p.output_rows(input)?;
    p.set_logits(logits)?;
    let mut rig = Rig::new(network);
    for token in [Token::Known(TokenId(3)), Token::Picked(0)] {
        let step = rig.step(&[span(0, 0, 1)]);
        (step.tokens, step.inputs[0][20]) = (vec![token], f32::NAN);
        rig.pick([(0, Pick::default())]);
    }
    Ok(rig.finish())
}

fn rig(vocabulary: usize) -> Result<Rig> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let input = p.input(Space::Step, vocabulary);
    let logits = p.output_rows(input)?;
    p.set_logits(logits)?;
    Ok(Rig::new(network))
}

fn picks(vocabulary: usize, deviation: f32) -> Result<Trial> {
    let mut rig = rig(vocabulary)?;
    let mut random = Random::new(vocabulary as u64);
    for (round, rows) in [ROWS, 1, ROWS, 1, 2].into_iter().enumerate() {
        let logits = &mut rig.step(&[span(0, 0, rows)]).inputs[0];
        // A sum of uniform numbers has tails, and so clear leaders.
        logits.iter_mut().for_each(|x| *x = deviation * (*x + random.centred(1.0)));
        // A tie for the lead.
        (logits[20], logits[vocabulary - 2]) = (4.0 * deviation, 4.0 * deviation);
        let kinds = (0..rows as u32).rev().zip(round * 3 % ROWS..);
        let picks = kinds.map(|(row, kind)| (row, pick(kind % ROWS, vocabulary, &mut random)));
        rig.pick(picks.collect::<Vec<_>>());
    }
    rig.step(&[span(0, 0, 3)]);
    Ok(rig.finish())
}

fn pick(kind: usize, vocabulary: usize, random: &mut Random) -> Pick {
    let key = noise_key(random.bits(), 0);
    let sample = |temperature, top_k, top_p, min_p| Pick {
        sampling: Some(Sampling { temperature, top_k, top_p, min_p, key }),
        ..Pick::default()
    };
    let words = vocabulary.div_ceil(32);
    let sparse = Some((0..words).map(|_| (random.bits() & random.bits()) as u32 | 2).collect());
    let only_one = Some((0..words).map(|word| u32::from(word == words - 1)).collect());
    let edit = |token: usize| Edit {
        token: TokenId(token as u32),
        penalty: 1.3,
        offset: if token == 20 { BANNED } else { random.centred(3.0) },
    };
    let edits = (0..vocabulary).step_by(2).take(700).map(edit).collect();
    match kind {
        0 => Pick::default(),
        1 => Pick { edits, return_logits: true, ..Pick::default() },
        2 => Pick { allowed: sparse, ..Pick::default() },
        3 => sample(0.7, 40, 0.9, 0.0),
        4 => sample(1.0, 0, 1.0, 0.0),
        5 => sample(1.0, 0, 0.6, 0.0),
        6 => sample(1.5, 0, 1.0, 0.1),
        7 => sample(0.8, 1, 1.0, 0.0),
        8 => sample(2.0, 3000, 0.5, 0.01),
        9 => sample(0.01, 0, 0.95, 0.0),
        10 => sample(1.0, 0, 0.001, 0.0),
        11 => Pick { allowed: only_one, ..sample(1.0, 20, 0.9, 0.0) },
        12 => Pick { edits, allowed: sparse, return_logits: true, ..sample(0.9, 20, 0.8, 0.05) },
        _ => sample(1.0, 5, 1.0, 0.0),
    }
}
