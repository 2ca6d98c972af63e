//! Builds a tokenizer as transformers does.

use std::collections::{BTreeMap, HashSet};

use kiln_checkpoint::{Document, TokenizerSource, Vocabulary};
use serde_json::{Map, Value};
use tokenizers::models::ModelWrapper;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, Encoding, SplitDelimiterBehavior, Token, Tokenizer as Pipeline};

use crate::{Error, Result};

/// How Qwen's tokenizers cut text into words; `vocab.json` and `merges.txt` do not say.
const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub(super) struct Loaded {
    pub pipeline: Pipeline,
    /// The text of `bos_token`, `eos_token` and their kin, by name.
    pub named_tokens: BTreeMap<String, String>,
    /// What the model wants before a text, such as BOS.
    pub first_tokens: Vec<u32>,
    /// What it wants after one.
    pub last_tokens: Vec<u32>,
}

pub(super) fn load(source: &TokenizerSource) -> Result<Loaded> {
    let (config, path) = (&source.config, source.path());
    let mut named_tokens = find_named_tokens(config);
    named_tokens.extend(find_named_tokens(&source.special_tokens));

    let damaged = |error| Error::file(path, error);
    let (mut pipeline, adds_start) = match &source.vocabulary {
        // As in transformers, this file alone decides on BOS where it exists.
        Vocabulary::Pipeline(file) => (file.text.parse().map_err(damaged)?, false),
        Vocabulary::Merges { entries, merges } => (
            from_merges(entries, merges, config)?,
            config.get("add_bos_token") == Some(&true.into()),
        ),
    };
    cache_no_words(&mut pipeline);
    pipeline.with_padding(None);
    pipeline.with_truncation(None).map_err(damaged)?;
    let missing = missing_tokens(source, &named_tokens, &pipeline);
    if !missing.is_empty() {
        pipeline.add_tokens(missing).map_err(damaged)?;
    }

    let start = named_tokens.get("bos_token").filter(|_| adds_start);
    let mut first_tokens = Vec::from_iter(start.and_then(|text| pipeline.token_to_id(text)));
    // The post-processor shows what it adds when it is given a text of one stand-in token.
    let stand_in = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
    let framed = pipeline.post_process(stand_in, None, true);
    let framed = framed.map_err(damaged)?;
    let mut sides = framed.get_ids().split(|&id| id == u32::MAX);
    first_tokens.extend(sides.next().unwrap_or_default());
    let last_tokens = sides.next().unwrap_or_default().to_vec();
    Ok(Loaded { pipeline, named_tokens, first_tokens, last_tokens })
}

/// The library keeps a BPE's words on every thread: up to 80 MB each, which outlive the model.
fn cache_no_words(pipeline: &mut Pipeline) {
    if let ModelWrapper::BPE(model) = pipeline.get_model() {
        let mut model = model.clone();
        model.resize_cache(0);
        pipeline.with_model(model);
    }
}

fn from_merges(
    entries: &Document,
    merges: &Document,
    config: &Map<String, Value>,
) -> Result<Pipeline> {
    let vocabulary: Vocab =
        serde_json::from_str(&entries.text).map_err(|error| Error::file(&entries.path, error))?;
    let pairs = merges.text.lines().filter(|line| !line.starts_with("#version")).map(|line| {
        let pair = line.split_once(' ').map(|(left, right)| (left.into(), right.into()));
        pair.ok_or_else(|| Error::file(&merges.path, format!("{line:?} is not a pair")))
    });
    let damaged = |error| Error::file(&entries.path, error);
    let model = BPE::builder().vocab_and_merges(vocabulary, pairs.collect::<Result<_>>()?);
    let mut pipeline = Pipeline::new(model.build().map_err(damaged)?);
    let prefix_space = config.get("add_prefix_space") == Some(&true.into());
    let bytes = ByteLevel::default().add_prefix_space(prefix_space);
    let class = config.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
    if class.starts_with("Qwen2") {
        let pattern = SplitPattern::Regex(QWEN_WORDS.into());
        let words =
            Split::new(pattern, SplitDelimiterBehavior::Isolated, false).map_err(damaged)?;
        let steps = Sequence::new(vec![words.into(), bytes.use_regex(false).into()]);
        pipeline.with_normalizer(Some(NFC)).map_err(damaged)?.with_pre_tokenizer(Some(steps));
    } else {
        pipeline.with_pre_tokenizer(Some(bytes));
    }
    pipeline.with_decoder(Some(bytes));
    Ok(pipeline)
}

/// A token is written as its text, or as an object with that text as `content`.
fn token_text(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

fn find_named_tokens(config: &Map<String, Value>) -> BTreeMap<String, String> {
    let extra = config.get("extra_special_tokens").and_then(Value::as_object);
    (config.iter().chain(extra.into_iter().flatten()))
        .filter(|(name, _)| name.ends_with("_token"))
        .filter_map(|(name, token)| Some((name.clone(), token_text(token)?.to_owned())))
        .collect()
}

/// The added tokens that only the files beside the vocabulary know, in the order of their ids.
fn missing_tokens(
    source: &TokenizerSource,
    named_tokens: &BTreeMap<String, String>,
    pipeline: &Pipeline,
) -> Vec<AddedToken> {
    let config = &source.config;
    let lists = ["additional_special_tokens", "extra_special_tokens"];
    let listed = lists.iter().filter_map(|name| config.get(*name)?.as_array()).flatten();
    let special: Vec<&str> =
        named_tokens.values().map(String::as_str).chain(listed.filter_map(token_text)).collect();

    let mut by_id = BTreeMap::new();
    for (text, id) in &source.added_tokens {
        by_id.insert(id.as_u64(), AddedToken::from(text, special.contains(&text.as_str())));
    }
    let described = config.get("added_tokens_decoder").and_then(Value::as_object);
    for (id, token) in described.into_iter().flatten() {
        let flag = |name: &str| token[name] == true;
        let added = AddedToken::from(token_text(token).unwrap_or_default(), flag("special"));
        let added = added.lstrip(flag("lstrip")).rstrip(flag("rstrip"));
        let added = added.normalized(flag("normalized")).single_word(flag("single_word"));
        by_id.insert(id.parse().ok(), added);
    }

    let in_vocabulary = special.into_iter().filter(|text| pipeline.token_to_id(text).is_some());
    let mut known: HashSet<String> =
        pipeline.get_added_vocabulary().get_vocab().keys().cloned().collect();
    let tokens = by_id.into_values().chain(in_vocabulary.map(|text| AddedToken::from(text, true)));
    tokens.filter(|token| known.insert(token.content.clone())).collect()
}
