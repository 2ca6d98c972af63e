//! Tiny checkpoints for tests, with the answers that transformers or mlx-lm give for them.
//!
//! `scripts/make_fixtures.py` records each config and the shapes of its tensors. The weights are
//! drawn here, from their names, as that script draws them. Any fault is a panic.

use kiln_program::{FloatType, Random};
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");

/// Tokens 0 to 2. The last ends a reply. The 256 bytes follow, and then pairs of letters.
const CONTROL_TOKENS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
const VOCABULARY: usize = 320;
const CHAT_TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
    {{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// A test may change the config or the tensors before it writes them.
#[derive(Clone, Debug)]
pub struct Fixture {
    pub config: Value,
    pub tensors: BTreeMap<String, Recipe>,
    pub tokens: Vec<u32>,
    /// Of each token but the first.
    pub logprobs: Vec<f32>,
}

/// A tensor of uniform numbers. Those of an integer type are drawn a byte at a time.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub dtype: String,
    pub shape: Vec<usize>,
    pub mean: f32,
    pub deviation: f32,
}

impl Fixture {
    /// Those that end in `_mlx` are quantized, in MLX's layout.
    pub fn names() -> Vec<String> {
        let paths = fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().path());
        let mut names: Vec<_> =
            paths.map(|path| path.file_stem().unwrap().display().to_string()).collect();
        names.sort();
        names
    }

    pub fn named(name: &str) -> Self {
        let text = fs::read_to_string(format!("{FOLDER}/{name}.json")).unwrap();
        let mut fields: Value = serde_json::from_str(&text).unwrap();
        Self {
            config: fields["config"].take(),
            tensors: recipes(&fields["tensors"]),
            tokens: serde_json::from_value(fields["tokens"].take()).unwrap(),
            logprobs: serde_json::from_value(fields["logprobs"].take()).unwrap(),
        }
    }

    /// Fills a folder with a whole checkpoint, with a byte-level tokenizer and a chat template.
    pub fn write(&self, folder: &Path) {
        let settings = json!({"chat_template": CHAT_TEMPLATE, "eos_token": CONTROL_TOKENS[2]});
        fs::write(folder.join("config.json"), self.config.to_string()).unwrap();
        fs::write(folder.join("tokenizer.json"), tokenizer().to_string()).unwrap();
        fs::write(folder.join("tokenizer_config.json"), settings.to_string()).unwrap();
        fs::write(folder.join("model.safetensors"), self.safetensors()).unwrap();
    }

    pub fn safetensors(&self) -> Vec<u8> {
        safetensors(&self.tensors)
    }
}

/// Reads a fixture's `tensors`.
pub fn recipes(recorded: &Value) -> BTreeMap<String, Recipe> {
    let mut tensors = BTreeMap::new();
    for (names, recipe) in recorded.as_object().unwrap() {
        let (dtype, shape, mean, deviation) = serde_json::from_value(recipe.clone()).unwrap();
        let recipe = Recipe { dtype, shape, mean, deviation };
        tensors.extend(unfold(names).into_iter().map(|name| (name, recipe.clone())));
    }
    tensors
}

/// The bytes of a weight file.
pub fn safetensors(tensors: &BTreeMap<String, Recipe>) -> Vec<u8> {
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, recipe) in tensors {
        let start = data.len();
        data.extend_from_slice(&recipe.draw(name));
        let offsets = [start, data.len()];
        header[name] =
            json!({"dtype": recipe.dtype, "shape": recipe.shape, "data_offsets": offsets});
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

impl Recipe {
    fn draw(&self, name: &str) -> Vec<u8> {
        let count = self.shape.iter().product::<usize>() * if self.dtype == "U32" { 4 } else { 1 };
        let numbers = Random::named(name).vector(count, self.mean, self.deviation);
        if self.dtype != "BF16" {
            // Two of the bytes would be NaN in E4M3.
            let codes = numbers.iter().map(|&number| number as u8);
            return codes.map(|code| code - u8::from(code % 128 == 127)).collect();
        }
        let mut bytes = vec![0; 2 * count];
        (0..count).for_each(|index| FloatType::Bf16.set(&mut bytes, index, numbers[index]));
        bytes
    }
}

/// All the names that one such as `layers.0|1.mlp` stands for.
fn unfold(names: &str) -> Vec<String> {
    let Some((first, rest)) = names.split_once('.') else { return vec![names.into()] };
    let ends = unfold(rest);
    first
        .split('|')
        .flat_map(|start| ends.iter().map(move |end| format!("{start}.{end}")))
        .collect()
}

fn tokenizer() -> Value {
    // Byte-level vocabularies spell the bytes that do not print with the characters from U+0100 on.
    let mut stand_ins = '\u{100}'..;
    let bytes = (0..=u8::MAX).map(|byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte).to_string(),
        _ => stand_ins.next().unwrap().to_string(),
    });
    let pairs =
        "taeionsr".chars().flat_map(|first| "henrtsia".chars().map(move |second| [first, second]));
    let merges: Vec<_> = pairs.take(VOCABULARY - 256 - CONTROL_TOKENS.len()).collect();
    let words = CONTROL_TOKENS
        .map(String::from)
        .into_iter()
        .chain(bytes)
        .chain(merges.iter().map(String::from_iter));
    let vocabulary: Map<_, _> = words.zip((0..).map(Value::from)).collect();
    let added = CONTROL_TOKENS.map(|content| {
        json!({
            "id": vocabulary[content], "content": content, "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false,
        })
    });
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    json!({
        "version": "1.0", "added_tokens": added, "pre_tokenizer": byte_level, "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    })
}
