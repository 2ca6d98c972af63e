//! What sentence-transformers' files add to a network: prompts, a length, pooling and dense layers.

use super::Pooling;
use crate::Options;
use kiln_checkpoint::{Config, Error, Package, Result};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

const POOLINGS: [(&str, &str, Pooling); 4] = [
    ("pooling_mode_cls_token", "cls", Pooling::First),
    ("pooling_mode_mean_tokens", "mean", Pooling::Mean),
    ("pooling_mode_max_tokens", "max", Pooling::Max),
    ("pooling_mode_lasttoken", "lasttoken", Pooling::Last),
];

/// The names that models and clients have for the two sides of a search.
const SIDES: [&[&str]; 2] =
    [&["query", "search_query"], &["document", "passage", "corpus", "search_document"]];

pub struct Pipeline {
    /// What follows the pooling.
    pub stages: Vec<Stage>,
    pub lowercases: bool,
    pub prompts: Prompts,
    pooling_file: Option<PathBuf>,
    longest: Option<usize>,
}

pub enum Stage {
    /// By its folder.
    Dense(PathBuf),
    Normalize,
}

/// The texts that a model was trained to find before its inputs.
#[derive(Clone, Debug, Default)]
pub struct Prompts {
    by_name: BTreeMap<String, String>,
    default: String,
    /// Whether a prompt's own rows stay out of the pooling.
    pub are_left_out: bool,
}

impl Pipeline {
    pub fn read(package: &Package) -> Result<Self> {
        let (folder, mut pooling_file, mut stages) = (package.path(), None, Vec::new());
        for (kind, place) in modules(package)? {
            let is_inside = place.components().all(|step| matches!(step, Component::Normal(_)));
            match (kind.as_str(), is_inside, &pooling_file) {
                ("Transformer", ..) => {}
                ("Pooling", true, None) => {
                    pooling_file = Some(folder.join(place).join("config.json"))
                }
                ("Dense", true, Some(_)) => stages.push(Stage::Dense(folder.join(place))),
                ("Normalize", ..) => stages.push(Stage::Normalize),
                _ => {
                    let problem = format!(
                        "has a module {kind} at {place:?}; Kiln supports a Transformer and a \
                         Pooling, and then Dense and Normalize, within the model's folder"
                    );
                    return Err(Error::File { path: folder.join("modules.json"), problem });
                }
            }
        }
        let settings = |name| Config::read_if_present(&folder.join(name));
        let text = settings("sentence_bert_config.json")?;
        // Newer files leave the length to the tokenizer, where a huge number means none.
        let tokenizer = settings("tokenizer_config.json")?;
        let longest = text.optional_size("max_seq_length")?;
        let longest = longest.or(tokenizer.optional_size("model_max_length").ok().flatten());
        let mut prompts = Prompts::read(&settings("config_sentence_transformers.json")?)?;
        if let Some(file) = &pooling_file {
            let included = Config::read_if_present(file)?.optional("include_prompt")?;
            prompts.are_left_out = included == Some(false);
        }
        Ok(Self { stages, lowercases: text.flag("do_lower_case")?, prompts, pooling_file, longest })
    }

    /// Without its file, as sentence-transformers chooses. MLX's copies of causal models keep the
    /// list of modules and lose their folders.
    pub fn pooling(&self, is_causal: bool) -> Result<Pooling> {
        match &self.pooling_file {
            Some(file) if !is_causal || file.exists() => read_pooling(&Config::read(file)?),
            _ => Ok(if is_causal { Pooling::Last } else { Pooling::Mean }),
        }
    }

    /// The length that it was trained on, unless another within its positions is asked for.
    pub fn context(&self, positions: usize, options: &Options) -> Result<usize> {
        match options.max_context {
            Some(asked) if asked > positions => Err(Error::Option(format!(
                "--max-model-len is {asked}, but this model has {positions} positions"
            ))),
            asked => Ok(asked.or(self.longest).unwrap_or(positions).min(positions)),
        }
    }
}

impl Prompts {
    fn read(config: &Config) -> Result<Self> {
        let (listed, mut prompts) = (config.section("prompts")?, Self::default());
        for name in listed.fields().keys() {
            prompts.by_name.insert(name.clone(), listed.optional(name)?.unwrap_or_default());
        }
        if let Some(name) = config.optional::<String>("default_prompt_name")? {
            let unknown = || config.error("default_prompt_name", "is not among the prompts");
            prompts.default = prompts.by_name.get(&name).ok_or_else(unknown)?.clone();
        }
        Ok(prompts)
    }

    /// The prompt of that name, or the default. Every model takes the names for a query and a
    /// document, since clients send them to all.
    pub fn find(&self, name: Option<&str>) -> Option<&str> {
        let Some(name) = name else { return Some(&self.default) };
        let side = SIDES.into_iter().find(|side| side.contains(&name));
        let names = [name].into_iter().chain(side.into_iter().flatten().copied());
        let mut known = names.filter_map(|name| self.by_name.get(name)).map(String::as_str);
        known.clone().find(|text| !text.is_empty()).or(known.next()).or(side.map(|_| ""))
    }

    pub fn names(&self) -> Vec<&str> {
        let mut names = Vec::from_iter(self.by_name.keys().map(String::as_str));
        names.extend(SIDES.map(|side| side[0]));
        names.sort_unstable();
        names.dedup();
        names
    }
}

/// The last word of each module's type, since the package has moved them about, and its folder.
pub fn modules(package: &Package) -> Result<Vec<(String, PathBuf)>> {
    let path = package.path().join("modules.json");
    if !path.exists() {
        return Ok(Vec::new());
    }
    let text =
        std::fs::read_to_string(&path).map_err(|cause| Error::Io { path: path.clone(), cause })?;
    let listed: Vec<Value> =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| Error::File {
            path,
            problem: format!("is not a list of modules: {cause}"),
        })?;
    let entry = |module: &Value| {
        let [kind, place] = ["type", "path"].map(|key| module[key].as_str().unwrap_or_default());
        (kind.rsplit('.').next().unwrap_or_default().into(), Path::new(place).into())
    };
    Ok(listed.iter().map(entry).collect())
}

fn read_pooling(config: &Config) -> Result<Pooling> {
    let named = config.optional::<String>("pooling_mode")?;
    let flags =
        config.fields().iter().filter(|(key, on)| key.starts_with("pooling_mode_") && **on == true);
    let modes: Vec<&str> =
        named.as_deref().map_or_else(|| flags.map(|(key, _)| &**key).collect(), |name| vec![name]);
    let known = POOLINGS.iter().find(|&&(flag, name, _)| modes == [flag] || modes == [name]);
    let unsupported =
        || config.error("pooling_mode", "must be one of cls, mean, max and lasttoken");
    known.map(|&(_, _, pooling)| pooling).ok_or_else(unsupported)
}
