//! GGUF files on the hub and in other programs' stores, whole and damaged.

use crate::Setup;
use kiln_checkpoint::Package;
use kiln_checkpoint::hub::Store;
use kiln_program::Random;
use serde_json::{Value, json};
use std::fs;
use std::path::Path;

const Q8_0: u32 = 8;
const IQ2_XS: u32 = 17;
/// A tensor of 4 rows of 32 in Q8_0, padded.
const TENSOR_BYTES: usize = 160;

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A value's type, and its bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::String(own) => (8, text(own)),
        Value::Array(items) => {
            let head =
                [&encode(&items[0]).0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()]
                    .concat();
            (9, head.into_iter().chain(items.iter().flat_map(|item| encode(item).1)).collect())
        }
        _ if value.is_u64() => (4, (value.as_u64().unwrap() as u32).to_le_bytes().into()),
        _ => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
    }
}

/// A file with the metadata of a tiny Llama, those changes to it, and tensors of that type.
fn file(changes: Value, tensors: &[&str], kind: u32) -> Vec<u8> {
    let mut fields = json!({
        "general.architecture": "llama", "llama.block_count": 1, "llama.context_length": 64,
        "llama.embedding_length": 32, "llama.attention.head_count": 8,
        "llama.attention.layer_norm_rms_epsilon": 1e-5, "general.sampling.top_k": 20,
        "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.tokens": ["a", "b", "ab", "<|im_end|>"], "tokenizer.ggml.token_type": [1, 1, 1, 3],
        "tokenizer.ggml.merges": ["a b"],
    });
    let fields = fields.as_object_mut().unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    let mut bytes = b"GGUF\x03\0\0\0".to_vec();
    bytes.extend([tensors.len() as u64, fields.len() as u64].map(u64::to_le_bytes).as_flattened());
    for (key, value) in fields {
        let (kind, value) = encode(value);
        bytes.extend([text(key), kind.to_le_bytes().into(), value].concat());
    }
    for (index, name) in tensors.iter().enumerate() {
        let (shape, offset) = ([32u64, 4].map(u64::to_le_bytes), (index * TENSOR_BYTES) as u64);
        bytes.extend(
            [
                &text(name)[..],
                &2u32.to_le_bytes(),
                shape.as_flattened(),
                &kind.to_le_bytes(),
                &offset.to_le_bytes(),
            ]
            .concat(),
        );
    }
    bytes.resize(bytes.len().next_multiple_of(32) + tensors.len() * TENSOR_BYTES, 0);
    bytes
}

const TENSORS: [&str; 2] = ["token_embd.weight", "blk.0.attn_k.weight"];

fn whole(changes: Value) -> Vec<u8> {
    file(changes, &TENSORS, Q8_0)
}

fn parts() -> [Vec<u8>; 2] {
    TENSORS.map(|name| file(json!({"split.count": 2, "split.tensors.count": 2}), &[name], Q8_0))
}

fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

/// Reads all that a load would.
fn read(path: &Path) -> kiln_checkpoint::Result<Package> {
    let package = Package::open(path)?;
    package.tokenizer()?;
    for module in ["model.embed_tokens", "model.layers.0.self_attn.k_proj"] {
        package.weights().matrix(module, &[4, 32])?.read(0..4)?;
    }
    Ok(package)
}

#[test]
fn a_tag_takes_its_own_files_and_another_type_is_refused_before_the_download() {
    let setup = Setup::new();
    let [first, second] = parts();
    let files = [
        ("m-IQ2_XS.gguf", file(json!({}), &TENSORS, IQ2_XS)),
        ("m-Q4_K_M.gguf", file(json!({}), &TENSORS, IQ2_XS)),
        ("Q8_0/m-Q8_0-00001-of-00002.gguf", first),
        ("Q8_0/m-Q8_0-00002-of-00002.gguf", second),
    ];
    setup.mock.state().files = files.map(|(name, bytes)| (name.into(), bytes)).into();
    for words in ["the type IQ2_XS", "try owner/model:Q8_0"] {
        setup.assert_fails("owner/model:IQ2_XS", words);
    }
    assert_eq!(
        setup.hub.describe("owner/model:q8_0").unwrap().config().size("vocab_size").unwrap(),
        4
    );
    assert!(!setup.hub.cache.join("models--owner--model/blobs").exists());

    let path = setup.hub.resolve("owner/model:q8_0", &|_| {}).unwrap();
    let generation = read(&path).unwrap().generation().clone();
    assert_eq!(
        (Vec::from_iter(generation.end_tokens.iter().map(|token| token.0)), generation.top_k),
        (vec![0, 3], Some(20))
    );
    assert_eq!(
        Vec::from_iter(setup.hub.list().unwrap().into_iter().map(|model| model.name)),
        ["owner/model:Q8_0"]
    );
}

#[test]
fn models_of_lm_studio_and_ollama_are_read_where_they_lie() {
    let setup = Setup::new();
    let (studio, ollama) =
        (setup.hub.lm_studio[0].join("maker/m-GGUF/m-Q8_0.gguf"), &setup.hub.ollama);
    write(&studio, whole(json!({})));
    write(&ollama.join("blobs/sha256-1"), whole(json!({})));
    write(&ollama.join("blobs/sha256-2"), r#"{"top_k": 7, "stop": ["x"]}"#);
    let layer = |kind, number| json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{number}")});
    let manifest = json!({"layers": [layer("model", 1), layer("params", 2)]});
    write(&ollama.join("manifests/registry.ollama.ai/library/tiny/latest"), manifest.to_string());

    let listed = setup.hub.list().unwrap();
    let named = Vec::from_iter(listed.iter().map(|model| (&*model.name, model.store)));
    assert_eq!(named, [("maker/m-GGUF:Q8_0", Store::LmStudio), ("tiny:latest", Store::Ollama)]);
    assert_eq!(setup.hub.resolve("maker/m-GGUF", &|_| {}).unwrap(), studio);
    assert_eq!(
        read(&setup.hub.resolve("tiny", &|_| {}).unwrap()).unwrap().generation().top_k,
        Some(7)
    );
    assert!(listed.iter().all(|model| setup.hub.remove(model).is_err()));
    assert!(setup.mock.state().requests.is_empty());
}

#[test]
fn what_is_wrong_with_a_file_is_named() {
    let (folder, good) = (tempfile::tempdir().unwrap(), whole(json!({})));
    let patched =
        |place: usize, bytes: &[u8]| [&good[..place], bytes, &good[place + bytes.len()..]].concat();
    let data = good.len() - 2 * TENSOR_BYTES;
    let last_name = good.windows(13).position(|window| window == b"attn_k.weight").unwrap() + 13;
    for (name, bytes, words) in [
        ("m.gguf", good[..100].to_vec(), "cut short or corrupt"),
        ("m.gguf", good[..good.len() - 40].to_vec(), "`blk.0.attn_k.weight` ends past"),
        ("m.gguf", patched(4, &[0, 0, 0, 3]), "big-endian"),
        ("m.gguf", patched(8, &[0xff; 8]), "claims 18446744073709551615 tensors"),
        ("m.gguf", patched(24, &[0x7f; 8]), "bytes in a text"),
        ("m.gguf", patched(last_name + 12, &[0xff; 8]), "cannot have the shape"),
        ("m.gguf", patched(last_name + 24, &[0; 8]), "cannot start at the offset 0"),
        ("m.gguf", patched(data, &[0, 0x7c]), "`token_embd.weight`: it holds NaN or an infinity"),
        (
            "m.gguf",
            whole(json!({"tokenizer.ggml.pre": "novel"})),
            "`tokenizer.ggml.pre` is \"novel\"",
        ),
        ("m.gguf", whole(json!({"general.architecture": "mamba"})), "\"mamba\""),
        ("m.gguf", whole(json!({"general.architecture": "gptoss"})), "Ollama's own layout"),
        ("m.gguf", whole(json!({"llama.vision.block_count": 2})), "Ollama's own layout"),
        ("m.gguf", whole(json!({"prism.hadamard.size": 2})), "rotated"),
        ("m.gguf", parts()[0].clone(), "one of 2 parts"),
        ("m-00001-of-00002.gguf", parts()[0].clone(), "m-00002-of-00002.gguf is missing"),
    ] {
        write(&folder.path().join(name), bytes);
        let message = read(&folder.path().join(name)).expect_err(words).to_string();
        assert!(message.contains(words), "{message}");
    }
}

/// `KILN_FUZZ_ROUNDS` makes it run for longer.
#[test]
fn no_damage_makes_the_reader_panic() {
    let rounds = std::env::var("KILN_FUZZ_ROUNDS").map_or(3000, |rounds| rounds.parse().unwrap());
    let (scratch, mut random, mut opened) =
        (tempfile::NamedTempFile::new().unwrap(), Random::new(1), 0);
    let seeds = [
        whole(json!({})),
        whole(json!({"tokenizer.ggml.model": "llama", "llama.rope.dimension_count": 4})),
    ];
    for round in 0..rounds {
        let mut bytes = seeds[round % seeds.len()].clone();
        for _ in 0..=random.below(3) {
            let place = random.below(bytes.len() - 2 * TENSOR_BYTES);
            let extreme = [0, 1, 1 << 31, u32::MAX.into(), 1 << 62, u64::MAX][random.below(6)];
            let (number, width) = if random.below(2) == 0 {
                (random.bits(), 1)
            } else {
                (extreme, 1 << random.below(4))
            };
            bytes[place..][..width].copy_from_slice(&number.to_le_bytes()[..width]);
        }
        bytes.truncate(random.below(10 * bytes.len()));
        fs::write(&scratch, bytes).unwrap();
        opened += usize::from(read(scratch.path()).is_ok());
    }
    assert!((rounds / 100..rounds / 2).contains(&opened), "{opened} of {rounds} opened");
}
