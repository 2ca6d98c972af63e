//! The Metal source: it is what wgpu would give Apple's compiler, it compiles, and it runs right.

mod clang;
mod compiling;
mod emulator;
mod hazards;
mod running;
mod variants;
