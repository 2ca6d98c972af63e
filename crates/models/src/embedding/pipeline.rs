//! What sentence-transformers' files add to a network: its pooling, and how text is cut.

use super::Pooling;
use crate::Options;
use kiln_checkpoint::{Config, Error, Package, Result};
use serde_json::Value;

const POOLINGS: [(&str, &str, Pooling); 4] = [
    ("pooling_mode_cls_token", "cls", Pooling::First),
    ("pooling_mode_mean_tokens", "mean", Pooling::Mean),
    ("pooling_mode_max_tokens", "max", Pooling::Max),
    ("pooling_mode_lasttoken", "lasttoken", Pooling::Last),
];

pub struct Pipeline {
    pub pooling: Pooling,
    pub lowercases: bool,
    longest: Option<usize>,
}

impl Pipeline {
    /// With none of the files, it takes the mean, as sentence-transformers does.
    pub fn read(package: &Package) -> Result<Self> {
        let (folder, mut pooling) = (package.path(), Pooling::Mean);
        let path = folder.join("modules.json");
        for module in modules(&path)? {
            let kind = module["type"].as_str().unwrap_or_default();
            match kind.rsplit('.').next() {
                Some("Transformer" | "Normalize") => {}
                Some("Pooling") if module["path"] == "1_Pooling" => {
                    pooling = read_pooling(&Config::read(&folder.join("1_Pooling/config.json"))?)?;
                }
                _ => {
                    let problem = format!("names a module that is not supported: {module}");
                    return Err(Error::File { path, problem });
                }
            }
        }
        let text = Config::read_if_present(&folder.join("sentence_bert_config.json"))?;
        // Newer files leave the length to the tokenizer, where a huge number means none.
        let tokenizer = Config::read_if_present(&folder.join("tokenizer_config.json"))?;
        let longest = text.optional_size("max_seq_length")?;
        let longest = longest.or(tokenizer.optional_size("model_max_length").ok().flatten());
        Ok(Self { pooling, lowercases: text.flag("do_lower_case")?, longest })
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

fn modules(path: &std::path::Path) -> Result<Vec<Value>> {
    if !path.exists() {
        return Ok(Vec::new());
    }
    let text =
        std::fs::read_to_string(path).map_err(|cause| Error::Io { path: path.into(), cause })?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| Error::File {
        path: path.into(),
        problem: format!("is not a list of modules: {cause}"),
    })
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
