//! The parts of a request that several APIs share.

mod attachment;
mod content;
mod custom_tool;
mod format;
mod generate;
mod history;
mod infill;
mod reader;
mod sampling;
mod skipped;
mod template;
mod token_ids;
mod tools;
mod unsupported;

pub use attachment::image_in;
pub use content::{Place, non_empty_list, system_parts, text_of};
pub use custom_tool::{custom_arguments, custom_input, custom_tool};
pub use format::strict;
pub use generate::{limit, logprob_count, stop_strings};
pub use history::start_chat;
pub use reader::Reader;
pub use skipped::note_skipped;
pub use template::{apply_verbosity, read_effort, read_template_options};
pub use token_ids::token_ids;
pub use tools::{function_tool, read_tool_choice};
pub use unsupported::{Unsupported, refuse_unsupported};
