//! Fill-in-the-middle, which three APIs ask for.

use kiln::{GenerateOptions, Infill, Prompt};

use super::reader::Reader;
use crate::error::Result;

impl Reader<'_> {
    /// The prompt for the gap between two texts. What ends the gap is added to `options`.
    pub fn gap(&self, prefix: &str, suffix: &str, options: &mut GenerateOptions) -> Result<Prompt> {
        let mut infill = Infill::default();
        (infill.prefix, infill.suffix) = (prefix.into(), suffix.into());
        let prompt = self.served.model.infill_prompt(&infill)?;
        if !options.ignore_end_tokens {
            options.stop_tokens.extend(prompt.stop_tokens);
        }
        Ok(Prompt::Tokens(prompt.tokens))
    }
}
