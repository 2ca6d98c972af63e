//! What a draft head adds: picks from a second program, and attention that skips the first token.

use super::Table;
use crate::rig::{Rig, span};
use crate::{Sensitivity, Size, Trial};
use kiln_program::op::{Attention, Embed, EmbedIndex, StoreKv, Visibility};
use kiln_program::pick::Pick;
use kiln_program::{
    Cache, CachedValue, FloatType, Format, Matrix, NetworkBuilder, Pool, ProgramId, Result, Space,
    Token,
};

pub fn add(table: &mut Table) {
    table.add("draft head picks in turn with the decoder", Size::Small, Sensitivity::Exact, picks);
    for (size, heads, width) in [(Size::Small, 2, 64), (Size::Real, 6, 256)] {
        let name = format!("draft head attention {heads}x{width} after the first token");
        table.add(name, size, Sensitivity::HalfCache, move || attention(heads, width));
    }
}

fn picks() -> Result<Trial> {
    const VOCABULARY: usize = 96;
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let input = p.input(Space::Step, VOCABULARY);
    let logits = p.output_rows(input)?;
    p.set_logits(logits)?;
    let head = p.begin_draft_program();
    let table = Matrix::random("table", [VOCABULARY; 2], Format::Float(FloatType::F32), 1.0)?;
    let embedded = p.push(Embed { table, index: EmbedIndex::Token, scale: 1.0 })?;
    // With one more buffer, its logits lie elsewhere than the decoder's.
    p.keep(embedded);
    let doubled = p.add(embedded, embedded)?;
    let logits = p.output_rows(doubled)?;
    p.set_logits(logits)?;

    let mut rig = Rig::new(network);
    let spans = [span(0, 0, 1), span(1, 0, 1)];
    for program in [ProgramId::DECODER, head, head, ProgramId::DECODER, head] {
        let step = rig.step_of(program, &spans, &[]);
        step.tokens.extend([1, 0].map(Token::Picked).into_iter().filter(|_| program == head));
        rig.pick([0, 1].map(|row| (row, Pick { return_logits: true, ..Pick::default() })));
    }
    Ok(rig.finish())
}

fn attention(heads: usize, width: usize) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let pool = p.pool(Pool::Full);
    let cache = p.cache(Cache { pool, heads: 1, key_width: width, value: CachedValue::Separate });
    let [query, key, value] = [heads * width, width, width].map(|it| p.input(Space::Step, it));
    let value = Some(value);
    p.store(StoreKv { cache, key, value, key_norm: None, value_norm: None, rope: None })?;
    let causal = Attention::causal(cache, query, 2.0 / (width as f32).sqrt());
    let output = p.push(Attention { visibility: Visibility::AfterFirst, ..causal })?;
    p.keep(output);

    let mut rig = Rig::new(network);
    rig.step(&[span(0, 0, 70), span(1, 0, 1), span(2, 0, 3)]);
    rig.step(&[span(1, 1, 1), span(0, 70, 1), span(2, 3, 1)]);
    rig.step(&[span(1, 2, 1)]);
    Ok(rig.finish())
}
