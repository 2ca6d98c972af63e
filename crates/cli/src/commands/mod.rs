//! One file for each command.

pub mod bench;
pub mod cache;
pub mod doctor;
pub mod hub;
pub mod launch;
pub mod perplexity;
pub mod quantize;
pub mod remote;
pub mod run;
pub mod serve;
pub mod show;
pub mod transcribe;
pub mod tune;
