//! Which files of a folder or a repository make up the model.

use crate::error::AtPath;
use crate::tensors::{Tensor, WeightFile};
use crate::{Config, Error, Result, npz, safetensors};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const ADAPTER: &str = "adapter_config.json";
const NUMPY_FILE: &str = "weights.npz";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

/// What a model may need beside its config and its weights.
pub(crate) const COMPANIONS: [&str; 18] = [
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    "2_Dense/config.json",
    "2_Dense/model.safetensors",
    "3_Dense/config.json",
    "3_Dense/model.safetensors",
];

/// What stands for [`TOKENIZER`] in a model that lacks it, as Qwen3-ASR does.
pub(crate) const TOKENIZER_PARTS: [&str; 2] = ["vocab.json", "merges.txt"];

/// The names of a folder's files. A link to nothing is not a file.
pub(crate) fn names_in(folder: &Path) -> Result<BTreeSet<String>> {
    let entries = std::fs::read_dir(folder).at(folder)?.flatten();
    let files = entries.filter(|entry| entry.path().is_file());
    Ok(files.filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// The weight files of a folder, all of which are there.
pub(crate) fn weights_in(folder: &Path) -> Result<Vec<String>> {
    let index = Config::read_if_present(&folder.join(INDEX))?;
    let indexed = indexed_files(&index)?;
    let mut names = names_in(folder)?;
    // An index may name files in folders.
    names.extend(indexed.keys().filter(|file| folder.join(file).is_file()).cloned());
    choose_weights(&names, indexed).map_err(|problem| Error::file(folder, problem))
}

/// The tensors of all the files, by name.
pub(crate) fn open_all(folder: &Path, names: &[String]) -> Result<BTreeMap<String, Tensor>> {
    let mut tensors = BTreeMap::new();
    for name in names {
        let file = WeightFile::open(&folder.join(name))?;
        let read =
            if name.ends_with(".npz") { npz::read_entries } else { safetensors::read_header };
        for placed in read(&file.path, &file.file)? {
            if let Some(twin) = tensors.insert(placed.name.clone(), Tensor::new(&file, placed)) {
                let problem = format!("is in both {} and {name}", twin.file.path.display());
                return Err(Error::tensor(&twin.name, problem));
            }
        }
    }
    Ok(tensors)
}

/// The files that an index names, each with whether the language model needs it.
pub(crate) fn indexed_files(index: &Config) -> Result<BTreeMap<String, bool>> {
    const OPTIONAL: [&str; 8] = [
        "vis",
        "audio_tower",
        "embed_vision",
        "embed_audio",
        "multi_modal_projector",
        "connector",
        "mtp",
        "draft",
    ];
    let (map, mut files) = (index.section("weight_map")?, BTreeMap::new());
    for tensor in map.fields().keys() {
        let file: String = map.get(tensor)?;
        if !Path::new(&file).components().all(|step| matches!(step, Component::Normal(_))) {
            return Err(map.error(tensor, "must name a file within the model's folder"));
        }
        let is_optional = tensor
            .split('.')
            .take(3)
            .any(|step| OPTIONAL.iter().any(|start| step.starts_with(start)));
        *files.entry(file).or_default() |= !is_optional;
    }
    Ok(files)
}

/// Picks the weights among `names`, or says what the folder or repository lacks.
pub(crate) fn choose_weights(
    names: &BTreeSet<String>,
    indexed: BTreeMap<String, bool>,
) -> Result<Vec<String>, String> {
    let wanted = indexed.into_iter().filter(|(file, needed)| *needed || names.contains(file));
    let indexed: BTreeSet<_> = wanted.map(|(file, _)| file).collect();
    if !indexed.is_empty() && indexed.is_subset(names) {
        return Ok(indexed.into_iter().collect());
    }
    if names.contains(SINGLE_FILE) {
        return Ok(vec![SINGLE_FILE.into()]);
    }
    let named = |start: &str| -> BTreeSet<String> {
        let fits = |name: &&String| name.starts_with(start) && name.ends_with(".safetensors");
        names.iter().filter(fits).flat_map(|name| fellow_shards(name)).collect()
    };
    let by_name = ["model", "weights"].map(named).into_iter().find(|files| !files.is_empty());
    // Converters often copy the index of their source, which then names none of the files here.
    let chosen = by_name.filter(|_| indexed.is_disjoint(names)).unwrap_or(indexed);
    if let Some(missing) = chosen.difference(names).next() {
        return Err(format!("lacks the weight file {missing}"));
    }
    if chosen.is_empty() {
        return names
            .get(NUMPY_FILE)
            .map(|file| vec![file.clone()])
            .ok_or_else(|| no_weights(names));
    }
    Ok(chosen.into_iter().collect())
}

pub(crate) fn shard_name(stem: &str, number: usize, count: usize) -> String {
    format!("{stem}-{number:05}-of-{count:05}.safetensors")
}

/// All the shards that a name such as `model-00002-of-00003.safetensors` implies.
fn fellow_shards(name: &str) -> Vec<String> {
    let shards = || {
        let (start, count) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
        let (stem, count) = (start.rsplit_once('-')?.0, usize::from(count.parse::<u16>().ok()?));
        let shards: Vec<_> = (1..=count).map(|number| shard_name(stem, number, count)).collect();
        shards.iter().any(|shard| shard == name).then_some(shards)
    };
    shards().unwrap_or_else(|| vec![name.into()])
}

fn no_weights(names: &BTreeSet<String>) -> String {
    let has = |ending: &str| names.iter().any(|name| name.ends_with(ending));
    let found = if has(ADAPTER) {
        "has only an adapter, which `mlx_lm.fuse` must first merge into its base model"
    } else if has(".bin") || has(".pth") || has(".pt") {
        "has only pickled PyTorch weights"
    } else {
        "has no model.safetensors"
    };
    format!("{found}; Kiln loads GGUF files, and safetensors in Hugging Face's or MLX's layout")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(names: &[&str], indexed: &[&str]) -> Result<Vec<String>, String> {
        let indexed = indexed.iter().map(|name| (name.to_string(), true));
        choose_weights(&names.iter().map(|name| name.to_string()).collect(), indexed.collect())
    }

    const SHARDS: [&str; 2] =
        ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

    #[test]
    fn skips_second_copies_and_stale_indexes() {
        let names = [SHARDS[0], SHARDS[1], "consolidated.safetensors"];
        assert_eq!(choose(&names, &SHARDS).unwrap(), SHARDS);
        assert_eq!(choose(&names, &["model-00001-of-00005.safetensors"]).unwrap(), SHARDS);
        assert_eq!(choose(&[SINGLE_FILE], &SHARDS).unwrap(), [SINGLE_FILE]);
        assert_eq!(choose(&[SINGLE_FILE, SHARDS[0], SHARDS[1]], &SHARDS).unwrap(), SHARDS);
    }

    #[test]
    fn an_index_may_name_a_tower_in_a_folder_and_lack_it() {
        const TOWER: &str = "optiq/optiq_vision.safetensors";
        let folder = tempfile::tempdir().unwrap();
        let write =
            |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
        let index = |tower: &str| serde_json::json!({"weight_map": {"lm_head.weight": SHARDS[0], "vision_tower.x": tower}});
        write(INDEX, &index(TOWER).to_string());
        write(SHARDS[0], "");
        assert_eq!(weights_in(folder.path()).unwrap(), SHARDS[..1]);
        std::fs::create_dir(folder.path().join("optiq")).unwrap();
        write(TOWER, "");
        assert_eq!(weights_in(folder.path()).unwrap(), [SHARDS[0], TOWER]);
        write(INDEX, &index("../tower.safetensors").to_string());
        assert!(
            weights_in(folder.path())
                .unwrap_err()
                .to_string()
                .contains("within the model's folder")
        );
    }

    #[test]
    fn names_a_missing_shard_with_or_without_an_index() {
        for indexed in [&SHARDS[..], &[]] {
            assert!(choose(&SHARDS[..1], indexed).unwrap_err().contains(SHARDS[1]));
        }
    }
}
