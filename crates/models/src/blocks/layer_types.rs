use kiln_checkpoint::{Config, Result};

pub const FULL: &str = "full_attention";
pub const SLIDING: &str = "sliding_attention";

/// The kind of each layer, from `layer_types` or else from the family's own rule. A layer has
/// full attention, or is of the one `other` kind that the family has.
pub fn layer_types(
    config: &Config,
    other: &'static str,
    is_full: impl Fn(usize) -> bool,
) -> Result<Vec<&'static str>> {
    let by_rule = |layer| if is_full(layer) { FULL } else { other };
    kinds_of_layers(config, "layer_types", [FULL, other], by_rule)
}

/// A list in the config that gives each layer one of those kinds.
pub fn kinds_of_layers<const N: usize>(
    config: &Config,
    key: &str,
    kinds: [&'static str; N],
    by_rule: impl Fn(usize) -> &'static str,
) -> Result<Vec<&'static str>> {
    let layers = config.size("num_hidden_layers")?;
    let Some(listed) = config.optional::<Vec<String>>(key)? else {
        return Ok((0..layers).map(by_rule).collect());
    };
    if listed.len() != layers {
        let problem = format!("lists {} layers, but num_hidden_layers is {layers}", listed.len());
        return Err(config.error(key, problem));
    }
    let known = |name: String| {
        let unknown = || format!("has the kind `{name}`; Kiln supports {kinds:?} in this family");
        kinds.into_iter().find(|kind| *kind == name).ok_or_else(|| config.error(key, unknown()))
    };
    listed.into_iter().map(known).collect()
}
