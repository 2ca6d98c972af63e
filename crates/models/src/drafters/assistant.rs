//! Gemma 4's assistant: a few narrow layers that attend to the model's own caches.

use super::{Drafter, expect_size, text_config};
use crate::Options;
use crate::families::gemma4::{self, Mixers};
use crate::source::{Media, Source};
use kiln_checkpoint::Result;
use kiln_program::op::{Splice, SpliceMedia};
use kiln_program::{Activation, DraftHead, DraftKind, Matrix, NetworkBuilder};
use serde_json::json;

/// What the assistant takes from the model.
pub struct Backbone {
    pub embeddings: Matrix,
    pub mixers: Mixers,
    pub context_length: usize,
}

pub fn attach(
    source: &Source,
    drafter: &Drafter,
    backbone: &Backbone,
    network: &mut NetworkBuilder,
) -> Result<()> {
    let (root, config) = (&drafter.root, text_config(&drafter.config)?);
    let (vocabulary, width) = (backbone.embeddings.rows(), backbone.embeddings.columns());
    expect_size(&drafter.config, "backbone_hidden_size", width)?;
    expect_size(&config, "vocab_size", vocabulary)?;
    config.only("hidden_size_per_layer_input", 0)?;
    // It only spares work on the output head, all of whose logits are computed here.
    root.ignore("masked_embedding");
    let own = Source {
        config: config.with_defaults(json!({"hidden_size_per_layer_input": 0})),
        root: root.clone(),
        body: root.at("model"),
        head: root.at("lm_head"),
        tied_by_wrapper: false,
        options: Options::default(),
        media: Media::default(),
        drafter: None,
        ..source.clone()
    };
    let mut d = gemma4::decoder(&own, network)?;
    (d.context_length, d.head_activation) = (backbone.context_length, Activation::Identity);
    let mut mixers = Mixers::read(&d, &own)?;
    mixers.borrow_caches(&backbone.mixers, &d.config)?;

    let program = d.p.begin_draft_program();
    let token = d.embed_from(backbone.embeddings.clone(), (width as f32).sqrt())?;
    let state = d.p.push(SpliceMedia { input: token, column: 0, mode: Splice::Replace })?;
    let narrowing = root.matrix("pre_projection", &[d.width(), 2 * width])?;
    let x = d.p.linear(token, narrowing.column_part(0, 2)?, None)?;
    let x = d.p.linear(state, narrowing.column_part(1, 2)?, Some(x))?;
    let x = gemma4::layers(&mut d, &own.body, &mut mixers, x, 0)?;
    let normed = d.final_norm(x)?;
    let state = d.p.linear(normed, root.matrix("post_projection", &[width, x.width])?, None)?;
    d.p.store_hidden(state)?;
    let output_rows = d.p.output_rows(x)?;
    d.project_logits(output_rows)?;
    Ok(d.p.set_draft_head(DraftHead { program, kind: DraftKind::SharedKv })?)
}
