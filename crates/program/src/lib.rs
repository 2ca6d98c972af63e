//! What models, backends and the engine agree on. Internal to Kiln: no stable API.
//!
//! A model family appends [`op`]s to a [`Builder`] once, at load. The result is a [`Network`] of
//! straight-line programs. A [`Device`] plans kernels and buffers for it and becomes a [`Backend`],
//! which runs one [`Step`] after another. The [`mod@reference`] backend defines each op.

mod activation;
mod backend;
mod builder;
pub mod compare;
mod draft;
mod error;
mod ids;
mod network;
pub mod op;
pub mod pick;
pub mod reference;
mod step;
mod storage;
pub mod transfer;
pub mod turbo;
mod validate;
mod weights;

pub use activation::Activation;
pub use backend::{
    Backend, Capacity, Costs, Device, DeviceMemory, Limits, LoadProgress, OpProfile, Peak,
};
pub use builder::{Builder, NetworkBuilder};
pub use draft::{DraftBlock, DraftHead, DraftKind, Selector};
pub use error::{Error, Result};
pub use ids::{BufferId, CacheId, PageId, PoolId, ProgramId, SlotId, StateId, TokenId};
pub use network::{Buffer, Cache, CachedValue, Network, Node, Pool, Program, Space, State, Value};
pub use step::{MAX_TENTATIVE, NO_ROW, PAGE_TOKENS, Recurrence, Sequence, Step, Token};
pub use storage::{BufferUse, Storage};
pub use turbo::KvFormat;
pub use weights::{
    Block, FloatType, Format, GgmlType, Matrix, Plane, Random, RowSource, Vector, ggml, minifloat,
};
