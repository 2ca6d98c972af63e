//! Runs encoder jobs, and reads kept values back.

use super::Runner;
use crate::guard::guarded;
use crate::scheduler::{Encoding, Span, Target};
use crate::{EncoderJob, Event, Failure};
use kiln_program::op::{Op, RowTable};
use kiln_program::{Error, NO_ROW, Program, ProgramId, Result, Space, Step};
use std::collections::BTreeSet;
use std::sync::Arc;

impl Runner {
    /// Fills an encoder output unless that has been done. A bad job fails its request alone.
    pub(super) fn encode(&mut self, encoding: &Encoding, report_kept: bool) -> Result<()> {
        let Encoding { request, target, encoded, jobs } = encoding;
        let keep = report_kept && *target == Target::Source { keep: true };
        let missing = encoded.filled.get().is_none() || (keep && encoded.kept.get().is_none());
        for job in jobs.iter().filter(|_| missing) {
            match self.run_job(job, encoding) {
                Err(Error::InvalidStep(cause)) => {
                    self.requests.fail(*request, format!("an encoder job is invalid: {cause}"));
                    return Ok(());
                }
                outcome => outcome?,
            }
            if keep {
                let values = self.read_kept(job.program)?;
                encoded.kept.get_or_init(|| values.into());
            }
        }
        encoded.filled.get_or_init(|| ());
        if let Some(values) = encoded.kept.get().filter(|_| keep).cloned() {
            self.requests.emit(*request, Event::Kept { program: jobs[0].program, values });
        }
        Ok(())
    }

    /// Runs a job that belongs to no request. A bad one fails alone.
    pub(super) fn encode_alone(
        &mut self,
        job: &EncoderJob,
    ) -> Result<Result<Vec<Vec<f32>>, Failure>> {
        let step = guarded(|| (job.step)()).map_err(Error::InvalidStep);
        let ran = step.and_then(|step| self.backend.forward(job.program, &step).map(|()| step));
        if let Err(Error::InvalidStep(cause)) = ran {
            return Ok(Err(Failure::Request(format!("an encoder job is invalid: {cause}"))));
        }
        self.requests.totals.prompt_tokens += ran?.tokens.len() as u64;
        self.requests.totals.encoder_steps += 1;
        self.requests.deliver(&self.mailbox);
        self.read_kept(job.program).map(Ok)
    }

    /// Reports the decoder's kept values for the step that was just submitted, to those who asked.
    pub(super) fn report_kept(&mut self, spans: &[Span]) -> Result<()> {
        let program = ProgramId::DECODER;
        let asked = |span: &&Span| {
            let reply = self.requests.replies.get(&span.request);
            !span.observed_rows.is_empty() && reply.is_some_and(|reply| reply.keep_prompt)
        };
        let spans: Vec<_> = spans.iter().filter(asked).collect();
        if spans.is_empty() {
            return Ok(());
        }
        let all = self.read_kept(program)?;
        let decoder = self.network.program(program);
        for span in spans {
            let rows_of = |(numbers, &value): (&Vec<f32>, _)| {
                let by_output = decoder.buffer(value).space == Space::Outputs;
                let rows = if by_output { &span.outputs } else { &span.observed_rows };
                numbers[rows.start * value.width..rows.end * value.width].to_vec()
            };
            let values: Arc<[_]> = all.iter().zip(&decoder.kept).map(rows_of).collect();
            self.requests.emit(span.request, Event::Kept { program, values });
        }
        Ok(())
    }

    fn run_job(&mut self, job: &EncoderJob, encoding: &Encoding) -> Result<()> {
        let mut step = guarded(|| (job.step)()).map_err(Error::InvalidStep)?;
        if encoding.target == Target::MediaStore {
            place_rows(self.network.program(job.program), &encoding.encoded.places, &mut step)?;
        } else {
            for sequence in &mut step.sequences {
                self.requests.scheduler.cache().point_at_source(&encoding.encoded, sequence);
            }
        }
        self.requests.totals.encoder_steps += 1;
        self.backend.forward(job.program, &step)
    }

    fn read_kept(&mut self, program: ProgramId) -> Result<Vec<Vec<f32>>> {
        let kept = &self.network.program(program).kept;
        kept.iter().map(|&value| self.backend.read(program, value)).collect()
    }
}

/// Turns rows of a span into rows of the media store, in the tables that `StoreMedia` ops name.
fn place_rows(program: &Program, places: &[u32], step: &mut Step) -> Result<()> {
    let tables = program.nodes.iter().filter_map(|node| match &node.op {
        Op::StoreMedia(op) => match op.table {
            RowTable::Given(index) => Some(index),
            RowTable::Outputs => None,
        },
        _ => None,
    });
    for table in tables.collect::<BTreeSet<_>>() {
        for row in step.tables.get_mut(table).into_iter().flatten().filter(|row| **row != NO_ROW) {
            let outside = || Error::InvalidStep(format!("row {row} is outside its media span"));
            *row = *places.get(*row as usize).ok_or_else(outside)?;
        }
    }
    Ok(())
}
