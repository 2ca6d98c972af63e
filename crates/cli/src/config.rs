//! `config.toml`. Its keys are the flags' names, and a flag overrides its key.

use crate::input;
use crate::values::{self, is_short_for};
use anyhow::{Context, anyhow};
use kiln::{Device, KvCache, LoadOptions, SamplingDefaults, Speculation};
use kiln_server::Retention;
use kiln_tools::home;
use serde::{Deserialize, Deserializer, de};
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::Path;
use toml::Spanned;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "parsed")]
    device: Option<Device>,
    #[serde(deserialize_with = "count::<_, 1, 1024>")]
    threads: Option<usize>,
    #[serde(deserialize_with = "size")]
    max_memory: Option<u64>,
    pub host: Option<String>,
    pub port: Option<u16>,
    #[serde(deserialize_with = "keep_alive")]
    pub keep_alive: Option<Retention>,
    pub allow_pull: bool,
    /// For a server that is given no model.
    pub default_model: Option<String>,
    /// By a model's whole name, its short name or its folder.
    pub models: BTreeMap<String, ModelConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelConfig {
    pub aliases: Vec<Spanned<String>>,
    pub pinned: bool,
    #[serde(deserialize_with = "keep_alive")]
    pub keep_alive: Option<Retention>,
    #[serde(deserialize_with = "count::<_, 2, { 1 << 30 }>")]
    max_model_len: Option<usize>,
    #[serde(deserialize_with = "count::<_, 1, 1024>")]
    pub max_num_seqs: Option<usize>,
    #[serde(deserialize_with = "count::<_, 1, 16384>")]
    prefill_tokens: Option<usize>,
    #[serde(deserialize_with = "parsed")]
    kv_cache: Option<KvCache>,
    #[serde(deserialize_with = "speculation")]
    speculate: Option<Speculation>,
    text_only: bool,
    top_k: Option<usize>,
    temperature: Option<Spanned<f32>>,
    top_p: Option<Spanned<f32>>,
    min_p: Option<Spanned<f32>>,
    repetition_penalty: Option<Spanned<f32>>,
    presence_penalty: Option<Spanned<f32>>,
    frequency_penalty: Option<Spanned<f32>>,
}

/// What is wrong, and at which bytes of the file.
type Fault = (String, Range<usize>);

impl Config {
    /// The defaults, if there is no file.
    pub fn read() -> anyhow::Result<Self> {
        let path = home::settings().map(|folder| folder.join("config.toml"));
        let Some(path) = path.filter(|path| path.exists()) else { return Ok(Self::default()) };
        let text = input::decode_text(&input::read_file(&path)?);
        let text = text.with_context(|| format!("cannot read {}", path.display()))?;
        Self::parse(&text).map_err(|problem| anyhow!("{}, {problem}", path.display()))
    }

    fn parse(text: &str) -> Result<Self, String> {
        let parsed = toml::from_str::<Self>(text)
            .map_err(|error| (error.message().into(), error.span().unwrap_or_default()));
        parsed.and_then(|config| config.check().map(|()| config)).map_err(|(problem, bytes)| {
            let line = text[..text.floor_char_boundary(bytes.start)].matches('\n').count();
            let quoted = text.lines().nth(line).unwrap_or_default().trim();
            format!("line {}, `{quoted}`: {problem}", line + 1)
        })
    }

    fn check(&self) -> Result<(), Fault> {
        let mut aliases = HashSet::new();
        for model in self.models.values() {
            if let Some(alias) = model.aliases.iter().find(|alias| !aliases.insert(alias.get_ref()))
            {
                return Err((format!("the alias {alias} is given twice"), alias.span()));
            }
            model.sampling()?;
        }
        Ok(())
    }

    /// The model that has this alias.
    pub fn aliased(&self, alias: &str) -> Option<&str> {
        let mut models = self.models.iter();
        let (name, _) =
            models.find(|(_, model)| model.aliases.iter().any(|own| own.get_ref() == alias))?;
        Some(name)
    }

    pub fn model(&self, name: &str) -> Option<&ModelConfig> {
        let folder = |name: &str| Path::new(name).canonicalize().ok();
        let means_it = |key: &str| {
            is_short_for(key, name) || folder(key).is_some_and(|it| Some(it) == folder(name))
        };
        let loosely = || self.models.iter().find(|(key, _)| means_it(key)).map(|(_, model)| model);
        self.models.get(name).or_else(loosely)
    }

    pub fn load_options(&self, model: Option<&str>) -> LoadOptions {
        let mut options = LoadOptions::default();
        options.device = self.device.unwrap_or_default();
        (options.threads, options.max_memory) = (self.threads, self.max_memory);
        if let Some(model) = model.and_then(|name| self.model(name)) {
            (options.max_context, options.prefill_tokens) =
                (model.max_model_len, model.prefill_tokens);
            options.kv_cache = model.kv_cache.unwrap_or_default();
            options.speculation = model.speculate.clone().unwrap_or_default();
            options.text_only = model.text_only;
            options.sampling = model.sampling().expect("it was checked as it was read");
        }
        options
    }
}

impl ModelConfig {
    fn sampling(&self) -> Result<SamplingDefaults, Fault> {
        type Field = fn(&mut SamplingDefaults) -> &mut Option<f32>;
        let fields: [(_, Field); 6] = [
            (&self.temperature, |it| &mut it.temperature),
            (&self.top_p, |it| &mut it.top_p),
            (&self.min_p, |it| &mut it.min_p),
            (&self.repetition_penalty, |it| &mut it.repetition_penalty),
            (&self.presence_penalty, |it| &mut it.presence_penalty),
            (&self.frequency_penalty, |it| &mut it.frequency_penalty),
        ];
        let mut sampling = SamplingDefaults::default();
        sampling.top_k = self.top_k;
        for (value, field) in fields {
            let Some(value) = value else { continue };
            *field(&mut sampling) = Some(*value.get_ref());
            sampling.validate().map_err(|invalid| (invalid.to_string(), value.span()))?;
        }
        Ok(sampling)
    }
}

/// Reads a string or a whole number as its flag would.
fn like_flag<'de, D: Deserializer<'de>, T>(
    value: D,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, D::Error> {
    let text = match toml::Value::deserialize(value)? {
        toml::Value::String(text) => text,
        toml::Value::Integer(number) => number.to_string(),
        other => {
            return Err(de::Error::custom(format!("a {} is not valid here", other.type_str())));
        }
    };
    parse(&text).map(Some).map_err(de::Error::custom)
}

fn parsed<'de, D: Deserializer<'de>, T: std::str::FromStr<Err = kiln::Error>>(
    value: D,
) -> Result<Option<T>, D::Error> {
    like_flag(value, |text| text.parse().map_err(|error: kiln::Error| error.to_string()))
}

fn count<'de, D: Deserializer<'de>, const LEAST: usize, const MOST: usize>(
    value: D,
) -> Result<Option<usize>, D::Error> {
    like_flag(value, values::count::<LEAST, MOST>)
}

fn size<'de, D: Deserializer<'de>>(value: D) -> Result<Option<u64>, D::Error> {
    like_flag(value, values::size)
}

fn keep_alive<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Retention>, D::Error> {
    like_flag(value, values::keep_alive)
}

fn speculation<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Speculation>, D::Error> {
    like_flag(value, values::speculation)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every key, as the manual shows it. Files like this one must open in every later release.
    fn documented() -> &'static str {
        let manual = include_str!("../../../docs/serving.md");
        manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap()
    }

    #[test]
    fn the_manuals_example_is_read_however_it_was_saved() {
        let windows = format!("\u{feff}{}", documented().replace('\n', "\r\n"));
        for text in [documented().into(), input::decode_text(windows.as_bytes()).unwrap()] {
            let config = Config::parse(&text).unwrap();
            let options = config.load_options(config.aliased("coder"));
            assert_eq!(
                (options.max_memory, options.max_context),
                (Some(48_000_000_000), Some(65536))
            );
            assert_eq!(
                (options.sampling.temperature, options.kv_cache.to_string()),
                (Some(0.7), "k8v4".into())
            );
            assert!(config.model("openai/whisper-base").unwrap().pinned);
        }
    }

    #[test]
    fn a_wrong_key_or_value_is_named_with_its_line() {
        for (line, problem) in [
            ("pined = true", "unknown field `pined`"),
            ("pinned = \"yes\"", "expected a boolean"),
            ("max_model_len = 1", "from 2 to"),
            ("max_model_len = 1.5", "float"),
            ("kv_cache = \"k3v3\"", "k3v3"),
            ("keep_alive = 30", "such as 90s"),
            ("top_p = 2", "top_p"),
            ("aliases = [\"a\", \"a\"]", "given twice"),
            ("speculate = off", "quoted"),
        ] {
            let error = Config::parse(&format!("port = 1\n[models.m]\n{line}\n")).err().unwrap();
            assert!(
                error.starts_with(&format!("line 3, `{line}`")) && error.contains(problem),
                "{error}"
            );
        }
    }
}
