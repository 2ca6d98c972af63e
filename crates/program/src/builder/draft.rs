//! Adds a draft head's programs, and the decoder's ops that fill its cache.

use super::Builder;
use crate::error::require;
use crate::op::{Linear, Norm, Op, StoreKv, StoreMedia, Visibility};
use crate::{BufferId, DraftHead, Error, Node, Program, ProgramId, Result, Value};
use std::collections::HashMap;

impl Builder<'_> {
    /// Adds a program whose steps have the decoder's limits, and appends to that from now on.
    pub fn begin_draft_program(&mut self) -> ProgramId {
        self.id = ProgramId(self.network.programs.len() as u32);
        self.network.programs.push(Program::default());
        self.id
    }

    pub fn return_to_decoder(&mut self) {
        self.id = ProgramId::DECODER;
    }

    /// Leaves each row where [`DraftHead::HIDDEN_ROWS`] says.
    pub fn store_hidden(&mut self, input: Value) -> Result<()> {
        self.store(StoreMedia { input, table: DraftHead::HIDDEN_ROWS, column: 0 })
    }

    /// Changes every attention that this program has so far.
    pub fn set_visibility(&mut self, visibility: Visibility) {
        for node in &mut self.program().nodes {
            if let Op::Attention(attention) = &mut node.op {
                attention.visibility = visibility;
            }
        }
    }

    /// Comes when the decoder and the head have their logits.
    pub fn set_draft_head(&mut self, head: DraftHead) -> Result<()> {
        let vocabulary = self.network.vocabulary();
        let mut logits = self.network.programs.iter().filter_map(|program| program.logits);
        let is_alike = logits.all(|logits| logits.width == vocabulary);
        require!(is_alike, Shape, "a draft head must have the model's {vocabulary} tokens");
        self.network.draft_head = Some(head);
        Ok(())
    }

    /// Appends the cache writes of another program, and only the ops that they need. `inputs` pairs
    /// whole buffers of that program with those of this one that stand in for them.
    pub fn copy_cache_writes(&mut self, from: ProgramId, inputs: &[(Value, Value)]) -> Result<()> {
        let mut copies: HashMap<BufferId, BufferId> =
            inputs.iter().map(|(theirs, ours)| (theirs.buffer, ours.buffer)).collect();
        let (mut needed, mut read) = (Vec::new(), Vec::new());
        for node in self.network.program(from).nodes.iter().rev() {
            let is_missing =
                |it: Value| read.contains(&it.buffer) && !copies.contains_key(&it.buffer);
            if matches!(node.op, Op::StoreKv(_)) || node.output.is_some_and(is_missing) {
                read.extend(node.op.inputs().iter().map(|input| input.buffer));
                needed.push(node.clone());
            }
        }
        for Node { mut op, output } in needed.into_iter().rev() {
            let name = op.name();
            let values: Vec<&mut Value> = match &mut op {
                Op::Norm(Norm { input, gate, residual, .. }) => {
                    gate.iter_mut().chain(residual).chain([input]).collect()
                }
                Op::Linear(Linear { input, residual: other, .. })
                | Op::StoreKv(StoreKv { key: input, value: other, .. }) => {
                    other.iter_mut().chain([input]).collect()
                }
                _ => return Err(Error::Shape(format!("a cache write cannot follow {name}"))),
            };
            for value in values {
                let missing = || Error::Shape(format!("{name} reads an input of its program"));
                value.buffer = *copies.get(&value.buffer).ok_or_else(missing)?;
            }
            match output {
                Some(output) => drop(copies.insert(output.buffer, self.push(op)?.buffer)),
                None => self.store(op)?,
            }
        }
        Ok(())
    }
}
