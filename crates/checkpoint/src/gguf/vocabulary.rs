//! A GGUF file's vocabulary, as the `tokenizer.json` that tokenizes as llama.cpp does.

use super::header::Header;
use crate::{Config, Document, Result, Templates, TokenizerSource, Vocabulary};
use serde::Serialize;
use serde::ser::Serializer;
use serde_json::{Map, Value, json};
use std::collections::HashMap;

const NORMAL: u8 = 1;
const UNKNOWN: u8 = 2;
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;
const UNUSED: u8 = 5;

/// Splitting a piece at every place takes the square of its length. SentencePiece's are short.
const MAX_MERGED_BYTES: usize = 256;

/// A file names only some of the tokens that end a reply. These do wherever they are markers.
const END_MARKERS: [&str; 18] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<eos>",
    "<|user|>",
    "<|observation|>",
    "<end_of_utterance>",
    "<｜end▁of▁sentence｜>",
    "[e~[",
];

const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT2_WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// How a byte-level vocabulary cuts text into words. A file has only a name for that.
struct Words {
    /// Each cuts the pieces that the last one left.
    patterns: Vec<String>,
    /// Whether a word that is a token is taken before any merge.
    whole_first: bool,
    /// Unless the file says.
    adds_start: bool,
}

impl Words {
    fn of(fields: &Config) -> Result<Self> {
        const KEY: &str = "tokenizer.ggml.pre";
        let by_letters = |letters: &str, digits: &str| {
            let word = format!(r"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+");
            vec![format!(
                r"{CONTRACTIONS}|{word}|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"
            )]
        };
        let by_case = |ending: &str, digits: &str| {
            let (lead, upper, lower) = (
                r"[^\r\n\p{L}\p{N}]?",
                r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
                r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
            );
            let words = format!("{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}");
            vec![format!(r"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}")]
        };
        let listed = |patterns: &[&str]| patterns.iter().map(|&pattern| pattern.into()).collect();
        let name = fields.optional::<String>(KEY)?.unwrap_or_default();
        let patterns = match name.as_str() {
            "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "lfm2" | "glm4" | "chatglm-bpe"
            | "dbrx" | "smaug-bpe" => by_letters(r"\p{L}", "{1,3}"),
            "qwen2" | "deepseek-r1-qwen" => by_letters(r"\p{L}", ""),
            "laguna" => [vec![r"\n+".into()], by_letters(r"\p{L}", "")].concat(),
            "qwen35" => by_letters(r"\p{L}\p{M}", ""),
            "gpt-4o" | "minimax-m2" => by_case(&format!("{CONTRACTIONS}?"), "{1,3}"),
            "tekken" | "pixtral" => by_case("", ""),
            "gpt-2" => listed(&[GPT2_WORDS]),
            "smollm" | "starcoder" | "refact" => listed(&[r"\p{N}", GPT2_WORDS]),
            "deepseek-v3" => listed(&[
                r"\p{N}{1,3}",
                "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+",
                &format!(
                    r"[[:punct:]][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
                ),
            ]),
            "deepseek-llm" => listed(&[
                r"[\r\n]",
                // The letters that had a case in Unicode 13, but for Georgian's.
                r"\s?[[\p{Lu}\p{Ll}\p{Lt}]&&\p{Age=13.0}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c88}\x{2d00}-\x{2d2d}\x{a790}-\x{ab68}\x{16e40}-\x{1d7cb}]]+",
                "\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+",
                r"\s+$",
                "[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}]+",
                r"\p{N}+",
            ]),
            _ => {
                let known = "llama-bpe, qwen2, qwen35, gpt-4o, tekken, glm4, lfm2, smollm, \
                             laguna, deepseek-llm, deepseek-v3 and gpt-2";
                return Err(fields.unsupported(KEY, &format!("the pre-tokenizers {known}")));
            }
        };
        let like_llama =
            ["llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2", "tekken", "pixtral"]
                .contains(&&*name);
        Ok(Self { patterns, whole_first: like_llama || name == "glm4", adds_start: like_llama })
    }
}

enum Kind {
    ByteLevel(Words),
    /// Has a score for each token, and no merges.
    SentencePiece,
    /// Has merges, of text in which spaces are marked.
    Gemma4,
}

pub(super) struct Tokens<'a> {
    header: &'a Header,
    kind: Kind,
    texts: &'a [Box<str>],
    kinds: &'a [f32],
}

impl<'a> Tokens<'a> {
    pub fn of(header: &'a Header) -> Result<Self> {
        const KEY: &str = "tokenizer.ggml.model";
        let (fields, texts) = (&header.fields, header.texts("tokenizer.ggml.tokens"));
        let kind = match fields.get::<String>(KEY)?.as_str() {
            "gpt2" => Kind::ByteLevel(Words::of(fields)?),
            "llama" => Kind::SentencePiece,
            "gemma4" => Kind::Gemma4,
            _ => return Err(fields.unsupported(KEY, "gpt2, llama and gemma4")),
        };
        if texts.is_empty() {
            return Err(fields.error("tokenizer.ggml.tokens", "is missing"));
        }
        Ok(Self { header, kind, texts, kinds: header.numbers("tokenizer.ggml.token_type") })
    }

    pub fn id(&self, text: &str) -> Option<usize> {
        self.texts.iter().position(|token| &**token == text)
    }

    /// The fields of a `generation_config.json`.
    pub fn generation(&self) -> Result<Value> {
        let mut ends: Vec<_> =
            ["eos", "eot", "eom"].map(|name| self.named(name)).into_iter().flatten().collect();
        // In gpt-oss this ends only a message, of which a reply has several.
        let goes_on = |text| text == "<|end|>" && self.id("<|call|>").is_some();
        let markers =
            (0..self.texts.len()).filter(|&id| matches!(self.kind_of(id), CONTROL | USER_DEFINED));
        ends.extend(
            markers.filter(|&id| {
                END_MARKERS.contains(&&*self.texts[id]) && !goes_on(&*self.texts[id])
            }),
        );
        let sampling = |key| self.header.fields.optional::<f64>(&format!("general.sampling.{key}"));
        Ok(json!({
            "eos_token_id": ends,
            "temperature": sampling("temp")?,
            "top_k": sampling("top_k")?,
            "top_p": sampling("top_p")?,
            "min_p": sampling("min_p")?,
            "repetition_penalty": sampling("penalty_repeat")?,
        }))
    }

    pub fn source(&self) -> Result<TokenizerSource> {
        let names = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
        let named = names.into_iter().filter_map(|(name, key)| {
            Some((format!("{name}_token"), self.texts[self.named(key)?].as_ref().into()))
        });
        let pipeline = Document { path: self.header.fields.file().into(), text: self.pipeline()? };
        Ok(TokenizerSource {
            vocabulary: Vocabulary::Pipeline(pipeline),
            config: named.collect(),
            special_tokens: Map::new(),
            added_tokens: Map::new(),
        })
    }

    fn pipeline(&self) -> Result<String> {
        #[derive(Serialize)]
        struct Pipeline<'a> {
            #[serde(flatten)]
            steps: Value,
            model: Model<'a>,
        }
        #[derive(Serialize)]
        struct Model<'a> {
            r#type: &'a str,
            byte_fallback: bool,
            ignore_merges: bool,
            #[serde(serialize_with = "as_object")]
            vocab: Vec<(&'a str, usize)>,
            merges: Vec<(&'a str, &'a str)>,
        }
        fn as_object<S: Serializer>(
            entries: &[(&str, usize)],
            serializer: S,
        ) -> Result<S::Ok, S::Error> {
            serializer.collect_map(entries.iter().copied())
        }

        let in_use = (0..self.texts.len())
            .filter(|&id| self.kind_of(id) != UNUSED || !self.texts[id].starts_with("[PAD"));
        let vocab: Vec<_> = in_use.map(|id| (&*self.texts[id], id)).collect();
        let ids: HashMap<_, _> = vocab.iter().copied().collect();
        let model = Model {
            r#type: "BPE",
            byte_fallback: !matches!(self.kind, Kind::ByteLevel(_)),
            ignore_merges: matches!(self.kind, Kind::ByteLevel(Words { whole_first: true, .. })),
            merges: match self.kind {
                Kind::SentencePiece => self.merges_by_score(&ids),
                _ => self.listed_merges(&ids),
            },
            vocab,
        };
        let mut steps = self.text_steps()?;
        steps["added_tokens"] = self.added_tokens();
        steps["post_processor"] = self.framing()?;
        Ok(serde_json::to_string(&Pipeline { steps, model }).expect("all keys are text"))
    }

    /// From text to words, and from tokens back to text.
    fn text_steps(&self) -> Result<Value> {
        let fields = &self.header.fields;
        let split = |pattern: &str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        if let Kind::ByteLevel(words) = &self.kind {
            let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
            let steps = Vec::from_iter(
                words.patterns.iter().map(|pattern| split(pattern)).chain([bytes.clone()]),
            );
            return Ok(json!({
                "normalizer": fields.flag("tokenizer.ggml.normalizer.nfc")?.then(|| json!({"type": "NFC"})),
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
                "decoder": bytes,
            }));
        }
        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(" ", "▁")];
        let mut decoders =
            vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        let is_gemma4 = matches!(self.kind, Kind::Gemma4);
        if fields.optional("tokenizer.ggml.add_space_prefix")?.unwrap_or(!is_gemma4) {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        Ok(json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": is_gemma4.then(|| split("\n+")),
            "decoder": {"type": "Sequence", "decoders": decoders},
        }))
    }

    fn added_tokens(&self) -> Value {
        // Phi-3's markers swallow the spaces after them, which no key says.
        let is_phi3 = matches!(self.kind, Kind::SentencePiece)
            && self.header.fields.only("general.architecture", "phi3").is_ok();
        let added = (0..self.texts.len())
            .filter(|&id| matches!(self.kind_of(id), UNKNOWN | CONTROL | USER_DEFINED));
        let described = added.filter(|&id| !self.texts[id].is_empty()).map(|id| {
            let text = &*self.texts[id];
            json!({
                "id": id, "content": text, "special": self.kind_of(id) != USER_DEFINED,
                "rstrip": is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&text),
                "lstrip": false, "single_word": false, "normalized": false,
            })
        });
        described.collect()
    }

    /// The tokens around a text.
    fn framing(&self) -> Result<Value> {
        let adds =
            |name: &str| self.header.fields.optional(&format!("tokenizer.ggml.add_{name}_token"));
        let adds_start = match &self.kind {
            Kind::ByteLevel(words) => adds("bos")?.unwrap_or(words.adds_start),
            Kind::SentencePiece => adds("bos")?.unwrap_or(true),
            Kind::Gemma4 => true,
        };
        let side = |name: &str, wanted: bool| {
            let ids = Vec::from_iter(self.named(name).filter(|_| wanted));
            json!({"id": name, "tokens": Vec::from_iter(ids.iter().map(|&id| &self.texts[id])), "ids": ids})
        };
        let marker = |name: &str| json!({"SpecialToken": {"id": name, "type_id": 0}});
        let text = |name: &str| json!({"Sequence": {"id": name, "type_id": 0}});
        Ok(json!({
            "type": "TemplateProcessing",
            "single": [marker("bos"), text("A"), marker("eos")],
            "pair": [text("A"), text("B")],
            "special_tokens": {"bos": side("bos", adds_start), "eos": side("eos", adds("eos")?.unwrap_or(false))},
        }))
    }

    fn listed_merges(&self, ids: &HashMap<&str, usize>) -> Vec<(&'a str, &'a str)> {
        let pair = |merge: &'a str| {
            // The left part may be a space itself.
            let (space, _) = merge.match_indices(' ').find(|&(place, _)| place > 0)?;
            let (left, right) = (&merge[..space], &merge[space + 1..]);
            [left, right, &[left, right].concat()]
                .iter()
                .all(|part| ids.contains_key(part))
                .then_some((left, right))
        };
        self.header.texts("tokenizer.ggml.merges").iter().filter_map(|merge| pair(merge)).collect()
    }

    /// Any two tokens that spell a third merge, those with the best such third first.
    fn merges_by_score(&self, ids: &HashMap<&str, usize>) -> Vec<(&'a str, &'a str)> {
        let scores = self.header.numbers("tokenizer.ggml.scores");
        let mut merges = Vec::new();
        for (id, text) in self.texts.iter().enumerate() {
            if self.kind_of(id) == NORMAL && text.len() <= MAX_MERGED_BYTES {
                let pairs = text.char_indices().skip(1).map(|(place, _)| text.split_at(place));
                let pairs =
                    pairs.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
                merges.extend(pairs.map(|pair| (scores.get(id).copied().unwrap_or(0.0), pair)));
            }
        }
        // Among equals SentencePiece takes the leftmost pair, so a run of spaces grows from its start.
        merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.0.len().cmp(&a.1.0.len())));
        merges.into_iter().map(|(_, pair)| pair).collect()
    }

    fn named(&self, name: &str) -> Option<usize> {
        let id = self.header.fields.get(&format!("tokenizer.ggml.{name}_token_id")).ok();
        id.filter(|&id: &usize| id < self.texts.len())
    }

    fn kind_of(&self, id: usize) -> u8 {
        self.kinds.get(id).map_or(NORMAL, |&kind| kind as u8)
    }
}

pub(super) fn templates(fields: &Config) -> Result<Templates> {
    let read = |key| -> Result<_> {
        Ok(fields.optional(key)?.map(|text| Document { path: fields.file().into(), text }))
    };
    Ok(Templates {
        default: read("tokenizer.chat_template")?,
        tool_use: read("tokenizer.chat_template.tool_use")?,
    })
}
