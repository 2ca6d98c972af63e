//! Wraps a backend, so that a test can watch its calls and act between them.

use kiln_program::pick::{Pick, Picked};
use kiln_program::transfer::Transfers;
use kiln_program::{Backend, OpProfile, ProgramId, Result, Step, Value};

pub enum Call<'a> {
    Forward(ProgramId, &'a Step),
    Pick(&'a mut [Pick]),
    Rest,
}

pub type Hook = Box<dyn FnMut(Call) -> Result<()> + Send>;

pub struct Spy {
    pub inner: Box<dyn Backend>,
    pub runs_ahead: bool,
    pub hook: Hook,
    /// The steps since profiling started.
    pub profiled: u64,
}

impl Backend for Spy {
    fn runs_ahead(&self) -> bool {
        self.runs_ahead
    }

    fn forward(&mut self, program: ProgramId, step: &Step) -> Result<()> {
        (self.hook)(Call::Forward(program, step))?;
        self.profiled += 1;
        self.inner.forward(program, step)
    }

    fn pick(&mut self, picks: &[Pick]) -> Result<()> {
        let mut picks = picks.to_vec();
        (self.hook)(Call::Pick(&mut picks))?;
        self.inner.pick(&picks)
    }

    fn wait(&mut self) -> Result<Picked<'_>> {
        self.inner.wait()
    }

    fn read(&mut self, program: ProgramId, value: Value) -> Result<Vec<f32>> {
        self.inner.read(program, value)
    }

    fn transfers(&mut self) -> Option<&mut dyn Transfers> {
        self.inner.transfers()
    }

    fn rest(&mut self) {
        (self.hook)(Call::Rest).unwrap();
    }

    fn start_profile(&mut self) {
        self.profiled = 0;
    }

    fn finish_profile(&mut self) -> Vec<OpProfile> {
        vec![OpProfile { calls: self.profiled, ..OpProfile::default() }]
    }
}
