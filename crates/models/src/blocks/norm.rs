use kiln_checkpoint::{Result, Weights};
use kiln_program::op::{HeadNorm, Norm};
use kiln_program::{Value, Vector};

/// How a model's RMS norms are stored and applied.
#[derive(Clone, Copy, Debug)]
pub struct RmsNorms {
    pub eps: f32,
    pub stored: StoredGain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredGain {
    AsIs,
    /// In both layouts.
    LessOne,
    /// In this checkpoint, though MLX's layout has the gain itself.
    LessOneUntilConverted,
}

impl RmsNorms {
    pub fn plain(eps: f32) -> Self {
        Self { eps, stored: StoredGain::AsIs }
    }

    /// The op for whole rows, to push as it is or with more fields set.
    pub fn of(self, input: Value, module: &Weights) -> Result<Norm> {
        Ok(Norm::rms(input, self.gain(module, input.width)?, self.eps))
    }

    pub fn of_head(self, width: usize, module: &Weights) -> Result<HeadNorm> {
        Ok(HeadNorm { width, weight: Some(self.gain(module, width)?), eps: self.eps })
    }

    /// The op for each run of `group` columns on its own.
    pub fn of_groups(self, input: Value, group: usize, module: &Weights) -> Result<Norm> {
        Ok(Norm { group, ..Norm::rms(input, self.gain(module, group)?, self.eps) })
    }

    /// The op for each of so many streams on its own, each with its own gain.
    pub fn of_streams(self, input: Value, streams: usize, module: &Weights) -> Result<Norm> {
        Ok(Norm { group: input.width / streams, ..self.of(input, module)? })
    }

    fn gain(self, module: &Weights, width: usize) -> Result<Vector> {
        let stored = module.vector("weight", &[width])?;
        if self.stored == StoredGain::AsIs {
            return Ok(stored);
        }
        let gain = stored.iter().map(|number| 1.0 + number).collect();
        if self.stored == StoredGain::LessOneUntilConverted {
            module.define_vector("weight", &[width], &gain);
        }
        Ok(gain)
    }
}
