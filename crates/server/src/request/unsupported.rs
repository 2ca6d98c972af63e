//! Options that would change a reply, and that Kiln does not implement. Each is refused, unless it
//! has the value that does nothing: many clients send every field that they know.

use serde_json::Value;

use crate::error::Result;
use crate::json::Object;

/// A field, the JSON of its idle value, and advice. An empty string, list or object is always idle.
pub struct Unsupported(pub &'static str, pub &'static str, pub &'static str);

pub(super) const EVERYWHERE: &[Unsupported] = &[
    Unsupported("use_beam_search", "false", ""),
    Unsupported("num_beams", "1", ""),
    Unsupported("length_penalty", "1", ""),
    Unsupported("early_stopping", "false", ""),
    Unsupported("guidance_scale", "1", ""),
    Unsupported("skip_special_tokens", "true", "control tokens are never shown"),
    Unsupported("truncate_prompt_tokens", "null", "shorten the prompt"),
    Unsupported("prompt_logprobs", "null", "use echo and logprobs on /v1/completions"),
    Unsupported("prompt_embeds", "null", ""),
    Unsupported("return_token_ids", "false", ""),
    Unsupported("return_tokens_as_token_ids", "false", ""),
    Unsupported("allowed_token_ids", "null", "use logit_bias or a grammar"),
    Unsupported("bad_words", "null", "use logit_bias or a grammar"),
    Unsupported("banned_strings", "null", "use logit_bias or a grammar"),
    Unsupported("token_ban_ranges", "null", ""),
    Unsupported("logits_processors", "null", ""),
    Unsupported("sampler_priority", "null", "only temperature_last changes the order"),
    Unsupported("sampler_order", "null", "only temperature_last changes the order"),
    Unsupported("guided_whitespace_pattern", "null", ""),
    Unsupported("chat_template", "null", "put chat_template.jinja in the model's folder"),
    Unsupported("documents", "null", "put them in a message"),
    Unsupported("mm_processor_kwargs", "null", ""),
    Unsupported("priority", "0", "requests run in order of arrival"),
    Unsupported("moderation", "null", ""),
];

pub fn refuse_unsupported(request: &Object, table: &[Unsupported]) -> Result<()> {
    for Unsupported(key, idle, advice) in table {
        if let Some(field) = request.field(key).filter(|field| !is_idle(field.value, idle)) {
            let joint = if advice.is_empty() { "" } else { "; " };
            let error = field.invalid(format!("is not supported{joint}{advice}"));
            return Err(error.with_code("unsupported_parameter"));
        }
    }
    Ok(())
}

fn is_idle(value: &Value, idle: &str) -> bool {
    match value {
        Value::Number(number) => number.as_f64() == idle.parse().ok(),
        Value::String(text) if text.is_empty() => true,
        Value::Array(items) if items.is_empty() => true,
        Value::Object(map) if map.is_empty() => true,
        _ => serde_json::from_str(idle).is_ok_and(|idle: Value| *value == idle),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refused(request: Value) -> Option<String> {
        refuse_unsupported(&Object::root(&request).unwrap(), EVERYWHERE).err()?.param
    }

    #[test]
    fn only_a_value_that_would_do_something_is_refused() {
        let idle = json!({"length_penalty": 1.0, "bad_words": [], "skip_special_tokens": true});
        assert_eq!(refused(idle), None);
        assert_eq!(refused(json!({"length_penalty": 1.5})).unwrap(), "length_penalty");
        assert_eq!(refused(json!({"prompt_logprobs": 0})).unwrap(), "prompt_logprobs");
        assert_eq!(refused(json!({"use_beam_search": true})).unwrap(), "use_beam_search");
    }
}
