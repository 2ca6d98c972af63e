//! Small integers with types, so that one kind cannot pass for another.

macro_rules! id {
    ($($(#[$doc:meta])* $name:ident)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(transparent)]
        pub struct $name(pub u32);

        impl $name {
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

id! {
    /// An entry of the vocabulary.
    TokenId
    /// A page within one pool. It names the same tokens in every cache of that pool.
    PageId
    /// One sequence's recurrent state, across all layers.
    SlotId
    /// A set of caches that share page tables.
    PoolId
    /// One layer's keys and values.
    CacheId
    /// One layer's recurrent state.
    StateId
    /// The output of one op, or an input of a program.
    BufferId
    /// A program of a network.
    ProgramId
}

impl ProgramId {
    /// The program that turns tokens into logits. The others draft or encode.
    pub const DECODER: Self = Self(0);
}
