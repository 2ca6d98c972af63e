//! Sampling fields, under Aphrodite's names. The library checks their ranges.

use kiln::{Model, Sampling};
use serde_json::Value;

use super::token_ids::token_ids;
use crate::error::{Result, excerpt};
use crate::json::{Field, FromField, Object};
use crate::limits;

const DEFAULT_BREAKERS: [&str; 4] = ["\n", ":", "\"", "*"];
/// OpenAI's bias for a ban.
const BANNED: f32 = -100.0;

/// Overwrites the model's defaults with what the request sets.
pub fn read(model: &Model, request: &Object, sampling: &mut Sampling) -> Result<()> {
    macro_rules! fields {
        ($($name:ident $(| $alias:literal)*,)*) => {
            $(overwrite(&mut sampling.$name, request, &[stringify!($name) $(, $alias)*])?;)*
        };
    }
    fields! {
        dry_multiplier, dry_base, dry_allowed_length, repetition_penalty | "repeat_penalty",
        frequency_penalty, presence_penalty, no_repeat_ngram_size, temperature,
        dynatemp_min | "dynatemp_low", dynatemp_max | "dynatemp_high", dynatemp_exponent,
        temperature_last, nsigma | "top_n_sigma", top_p, top_a, min_p, tfs | "tfs_z", eta_cutoff,
        epsilon_cutoff, typical_p, smoothing_factor, smoothing_curve, xtc_threshold,
        xtc_probability, skew, mirostat_mode | "mirostat", mirostat_tau, mirostat_eta,
    }
    if let Some(field) = request.field("top_k") {
        sampling.top_k = count_or_all(&field)?;
    }
    if let Some(field) = request.any_field(&["dry_range", "dry_penalty_last_n"]) {
        sampling.dry_range = count_or_all(&field)?;
    }
    if let Some(field) = request.field("logit_bias") {
        sampling.logit_bias = logit_bias(&field)?;
    }
    // SillyTavern sends an empty string for no bans.
    if let Some(field) = request.field("custom_token_bans").filter(|field| field.value != "") {
        let mut bans = token_ids(model, &field)?;
        bans.sort_unstable();
        bans.dedup();
        sampling.logit_bias.retain(|(id, _)| bans.binary_search(id).is_err());
        sampling.logit_bias.extend(bans.into_iter().map(|id| (id, BANNED)));
    }
    if let Some(field) = request.field("dry_sequence_breaker_ids") {
        sampling.dry_sequence_breaker_ids = token_ids(model, &field)?;
    } else {
        let breakers = breakers(request.field("dry_sequence_breakers"))?;
        for breaker in breakers.iter().filter(|it| sampling.dry_multiplier > 0.0 && !it.is_empty())
        {
            // After a letter, so that a tokenizer does not take it for the start of a text.
            let tokens = model.tokenize(&format!("a{breaker}"), false)?;
            sampling.dry_sequence_breaker_ids.extend(tokens.last());
        }
    }
    Ok(())
}

fn overwrite<'a, T: FromField<'a>>(
    value: &mut T,
    request: &Object<'a>,
    keys: &[&str],
) -> Result<()> {
    if let Some(field) = request.any_field(keys) {
        *value = field.read()?;
    }
    Ok(())
}

/// Clients say "no limit" with either -1 or 0.
fn count_or_all(field: &Field) -> Result<usize> {
    if field.integer()? == -1 { Ok(0) } else { field.read() }
}

fn logit_bias(field: &Field) -> Result<Vec<(u32, f32)>> {
    // SillyTavern sends an empty list for none.
    if field.value.as_array().is_some_and(Vec::is_empty) {
        return Ok(Vec::new());
    }
    let entry = |(key, value): (&String, _)| {
        let not_an_id = |_| field.invalid(format!("'{}' is not a token id", excerpt(key)));
        let id = key.parse().map_err(not_an_id)?;
        Ok((id, Field { value, path: format!("{}.{id}", field.path) }.read()?))
    };
    field.read::<Object>()?.map.iter().map(entry).collect()
}

/// A list of strings or, as SillyTavern sends it, that list's JSON text.
fn breakers(field: Option<Field>) -> Result<Vec<String>> {
    let Some(field) = field else { return Ok(DEFAULT_BREAKERS.map(String::from).into()) };
    let breakers: Vec<String> = match field.value {
        Value::String(text) if text.is_empty() => Vec::new(),
        Value::String(text) => Some(text)
            .filter(|text| text.len() <= limits::DRY_BREAKERS * limits::STOP_STRING_BYTES)
            .and_then(|text| serde_json::from_str(text).ok())
            .ok_or_else(|| field.expected("an array of strings"))?,
        _ => field.read()?,
    };
    let (count, bytes) = (limits::DRY_BREAKERS, limits::STOP_STRING_BYTES);
    if breakers.len() > count || breakers.iter().any(|breaker| breaker.len() > bytes) {
        return Err(field.invalid(format!("may have at most {count} strings of {bytes} bytes")));
    }
    Ok(breakers)
}
