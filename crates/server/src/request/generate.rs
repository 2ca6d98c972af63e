//! The options that every route takes for how to generate and when to stop.

use kiln::GenerateOptions;

use super::reader::Reader;
use super::sampling;
use super::token_ids::token_ids;
use super::unsupported::{self, refuse_unsupported};
use crate::error::Result;
use crate::json::{Field, Object};
use crate::limits;

impl Reader<'_> {
    /// `max_tokens` is as the API has read it, because each has its own name, range and default.
    pub fn generate_options(
        &self,
        request: &Object,
        max_tokens: Option<usize>,
    ) -> Result<GenerateOptions> {
        let model = &self.served.model;
        refuse_unsupported(request, unsupported::EVERYWHERE)?;
        let mut options = model.default_options();
        sampling::read(model, request, &mut options.sampling)?;
        options.seed = seed(request)?;
        options.choices = request.within("n", 1..=limits::CHOICES)?.unwrap_or(1);
        if request.optional("best_of")?.is_some_and(|best_of: usize| best_of != options.choices) {
            return Err(request.invalid("best_of", "is not supported, unless it equals n"));
        }
        options.max_tokens = max_tokens;
        let most = max_tokens.unwrap_or(usize::MAX);
        options.min_tokens = request.within("min_tokens", 0..=most)?.unwrap_or(0);
        options.stop = stop_strings(request.field("stop"))?;
        if let Some(ids) = request.field("stop_token_ids") {
            options.stop_tokens = token_ids(model, &ids)?;
        }
        options.ignore_end_tokens = request.or_default("ignore_eos")?;
        options.cache_salt = request.optional("cache_salt")?;
        Ok(options)
    }
}

/// -1 asks for a random seed, as in vLLM and llama.cpp.
fn seed(request: &Object) -> Result<Option<u64>> {
    let Some(field) = request.field("seed") else { return Ok(None) };
    match field.integer()? {
        -1 => Ok(None),
        seed if (i64::MIN.into()..=u64::MAX.into()).contains(&seed) => Ok(Some(seed as u64)),
        _ => Err(field.expected("a 64-bit integer")),
    }
}

/// A count of at least `least`. As in llama.cpp and LM Studio, -1 is no limit.
pub fn limit(field: Option<Field>, least: usize) -> Result<Option<usize>> {
    field.filter(|field| *field.value != -1).map(|it| it.within(least..=usize::MAX)).transpose()
}

/// One string or a list. An empty string stops nothing.
pub fn stop_strings(field: Option<Field>) -> Result<Vec<String>> {
    let Some(field) = field else { return Ok(Vec::new()) };
    let mut stops: Vec<String> = match field.value.as_str() {
        Some(stop) => vec![stop.into()],
        None => field.list(limits::STOP_STRINGS)?,
    };
    if stops.iter().any(|stop| stop.len() > limits::STOP_STRING_BYTES) {
        let most = limits::STOP_STRING_BYTES;
        return Err(field.invalid(format!("a stop string may have at most {most} bytes")));
    }
    stops.retain(|stop| !stop.is_empty());
    Ok(stops)
}

/// How many of the likeliest tokens to report.
pub fn logprob_count(request: &Object, key: &str) -> Result<Option<usize>> {
    request.within(key, 0..=limits::TOP_LOGPROBS)
}
