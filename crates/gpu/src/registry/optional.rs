//! The kernels and tricks that the backend can do without.

use kiln_program::{Error, Result};

/// In the order in which a failed self-test gives them up: the likeliest culprit first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Optional {
    TileMatvec,
    CooperativeMatmul,
    RowAttention,
    CooperativeAttention,
    Matmul,
    FusedCombine,
    FusedDelta,
    HalfMatvec,
    BatchedMatvec,
    FusedStore,
    DeltaSpan,
    FusedNorm,
    UnzeroedMemory,
}

impl Optional {
    pub const ALL: [Self; 13] = [
        Self::TileMatvec,
        Self::CooperativeMatmul,
        Self::RowAttention,
        Self::CooperativeAttention,
        Self::Matmul,
        Self::FusedCombine,
        Self::FusedDelta,
        Self::HalfMatvec,
        Self::BatchedMatvec,
        Self::FusedStore,
        Self::DeltaSpan,
        Self::FusedNorm,
        Self::UnzeroedMemory,
    ];

    pub fn name(self) -> &'static str {
        self.texts().0
    }

    /// What runs without it.
    pub fn fallback(self) -> &'static str {
        self.texts().1
    }

    pub fn named(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|optional| optional.name() == name).ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            Error::Device(format!("`{name}` is no optional GPU kernel: choose from {known}"))
        })
    }

    fn texts(self) -> (&'static str, &'static str) {
        match self {
            Self::CooperativeMatmul => ("cooperative_matmul", "the matmul on plain tiles"),
            Self::CooperativeAttention => ("cooperative_attention", "attention on plain tiles"),
            Self::Matmul => ("matmul", "the matvec for any number of rows"),
            Self::TileMatvec => ("tile_matvec", "the plain matvec, and then the matmul"),
            Self::HalfMatvec => ("half_matvec", "the matvec in f32"),
            Self::BatchedMatvec => ("batched_matvec", "the matvec for one row at a time"),
            Self::RowAttention => ("row_attention", "attention on tiles for decoding too"),
            Self::FusedStore => ("fused_store", "a separate cache write"),
            Self::DeltaSpan => ("delta_span", "the one-token delta kernel for long spans too"),
            Self::FusedCombine => ("fused_combine", "a separate sum of the experts"),
            Self::FusedDelta => ("fused_delta", "a separate norm after the delta kernel"),
            Self::FusedNorm => ("fused_norm", "a separate norm"),
            Self::UnzeroedMemory => ("unzeroed_memory", "kernels that zero workgroup memory"),
        }
    }
}
