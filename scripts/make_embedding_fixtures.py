#!/usr/bin/env python3
"""Records tiny embedders and rerankers, and their libraries' answers, for crates/kiln.

As in make_fixtures.py, no weights are recorded.
"""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import sentence_transformers
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from make_fixtures import fold
from support.tiny import weights

FIXTURES = Path(__file__).parent.parent / "crates/kiln/fixtures/embedding"
WORDS = ["<s>", "<pad>", "</s>", "<unk>", *"abcdefghijkl"]
TEXTS = ["a b c", "l", "d e f g h i j k a b c d e f g h i j k l"]
QUERY = "c a b"
SHAPE = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 96,
    "max_position_embeddings": 40,
    "num_labels": 1,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
SPECIAL_IDS = {f"{name}_token_id": 1 for name in ["pad", "bos", "eos", "cls", "sep"]}
SETTINGS: dict[str, dict[str, Any]] = {
    "bert": {"type_vocab_size": 2},
    "xlm-roberta": {"type_vocab_size": 1, "pad_token_id": 1},
    "nomic_bert": {},
    "modernbert": {"num_hidden_layers": 4, "local_attention": 6, **SPECIAL_IDS},
    "gemma3_text": {
        "use_bidirectional_attention": True,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 24,
        **GROUPED,
    },
    "qwen3": GROUPED,
}
# As on Qwen3-Reranker's model card.
JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
INSTRUCTIONS = {
    "scores": "Given a web search query, retrieve relevant passages that answer the query",
    "instructed": "Find letters",
}
QWEN_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

Fields = dict[str, Any]


def word_tokenizer(family: str) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>" if family == "qwen3" else "<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1" if family == "bert" else "<s> $A </s> </s> $B </s>",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    return tokenizer


def chat_tokenizer() -> Tokenizer:
    merges = [("y", "e"), ("ye", "s"), ("n", "o"), ("<", "D"), (":", "Ġ"), ("Ġ", "a"), ("Ċ", "Ċ")]
    words = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, merges))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def recipe(name: str, shape: list[int], family: str = "") -> weights.Recipe:
    if len(shape) == 2:
        return weights.Recipe("BF16", shape, 0.0, 1.0 if "embed" in name else 0.15)
    is_gain = name.endswith("weight") and family != "gemma3_text"
    return weights.Recipe("BF16", shape, float(is_gain), 0.2)


def write_files(folder: Path, files: Fields) -> None:
    for name, fields in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(fields))


def write_model(folder: Path, kind: Any, family: str, tokenizer: Tokenizer, **more: Any) -> Fields:
    """Returns the fixture's files and tensors."""
    config = transformers.AutoConfig.for_model(family, **SHAPE | SETTINGS[family] | more)
    kind.from_config(config).save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    recipes = {name: recipe(name, list(it.shape), family) for name, it in stored.items()}
    weights.write(folder, recipes)
    files = {
        "config.json": json.loads((folder / "config.json").read_text()),
        "tokenizer.json": json.loads(tokenizer.to_str()),
    }
    write_files(folder, files)
    return {"files": files, "tensors": fold(recipes)}


def answered(library: Any, answers: Fields) -> Fields:
    return {
        "computed_by": f"{library.__name__} {library.__version__}",
        "query": QUERY,
        "texts": TEXTS,
        "answers": {key: it.double().round(decimals=5).tolist() for key, it in answers.items()},
    }


def shortened(vectors: torch.Tensor) -> torch.Tensor:
    """Their first numbers, as `dimensions` keeps them."""
    return torch.nn.functional.normalize(vectors[:, :8]).flatten()


def each_pooling(family: str, folder: Path) -> Fields:
    tokenizer = word_tokenizer(family)
    stored = write_model(folder, transformers.AutoModel, family, tokenizer)
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    rows = [model(torch.tensor([tokenizer.encode(text).ids]))[0][0] for text in TEXTS]
    pooled = {
        "cls": [own[0] for own in rows],
        "mean": [own.mean(0) for own in rows],
        "max": [own.amax(0) for own in rows],
        "lasttoken": [own[-1] for own in rows],
    }
    answers = {mode: shortened(torch.stack(vectors)) for mode, vectors in pooled.items()}
    return answered(transformers, answers) | stored


def cross_encoder(family: str, folder: Path, **more: Any) -> Fields:
    kind, tokenizer = transformers.AutoModelForSequenceClassification, word_tokenizer(family)
    stored = write_model(folder, kind, family, tokenizer, **more)
    model = kind.from_pretrained(folder, dtype=torch.float32)

    def logit(text: str) -> Any:
        pair = tokenizer.encode(QUERY, text)
        types = {"token_type_ids": torch.tensor([pair.type_ids])} if family == "bert" else {}
        return model(torch.tensor([pair.ids]), **types).logits[0]

    scores = torch.cat([logit(text) for text in TEXTS]).sigmoid()
    return answered(transformers, {"scores": scores}) | stored


def causal_reranker(folder: Path) -> Fields:
    kind, tokenizer = transformers.AutoModelForCausalLM, chat_tokenizer()
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 400}
    stored = write_model(folder, kind, "qwen3", tokenizer, **sizes)
    model = kind.from_pretrained(folder, dtype=torch.float32)
    answers = [tokenizer.token_to_id(word) for word in ["yes", "no"]]

    def score(instruction: str, text: str) -> Any:
        tokens = tokenizer.encode(JUDGE.format(instruction, QUERY, text)).ids
        return model(torch.tensor([tokens])).logits[0, -1, answers].softmax(0)[0]

    scores = {
        key: torch.stack([score(instruction, text) for text in TEXTS])
        for key, instruction in INSTRUCTIONS.items()
    }
    return answered(transformers, scores) | stored


def pipeline(family: str, settings: Fields, stages: list[Fields | None], folder: Path) -> Fields:
    """With prompts, and after the pooling a Dense module for each config and Normalize for None."""
    stored = write_model(folder, transformers.AutoModel, family, word_tokenizer(family))
    kinds = ["Transformer", "Pooling", *("Dense" if stage else "Normalize" for stage in stages)]
    modules = [
        {"name": str(at), "path": f"{at}_{kind}" if at else "", "type": f"{MODULES}.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    stored["files"] |= {
        "modules.json": modules,
        "tokenizer_config.json": TOKENIZER_CONFIG,
        "1_Pooling/config.json": {
            "word_embedding_dimension": SHAPE["hidden_size"],
            "pooling_mode_mean_tokens": True,
            "include_prompt": settings["include_prompt"],
        },
        "config_sentence_transformers.json": {
            "prompts": {"query": "k k j ", "document": "h ", "other": "e f "},
            "default_prompt_name": settings["default"],
        },
    }
    write_files(folder, stored["files"])
    stored["folders"] = {}
    for module, config in zip(modules[2:], stages, strict=True):
        if config:
            shapes = {"linear.weight": [config["out_features"], config["in_features"]]}
            shapes |= {"linear.bias": [config["out_features"]]} if config["bias"] else {}
            recipes = {name: recipe(name, shape) for name, shape in shapes.items()}
            write_files(folder / module["path"], {"config.json": config})
            weights.write(folder / module["path"], recipes)
            files = {"config.json": config}
            stored["folders"][module["path"]] = {"files": files, "tensors": recipes}
    model = sentence_transformers.SentenceTransformer(
        str(folder), model_kwargs={"dtype": torch.float32}
    )
    answers = {
        name or "": shortened(model.encode(TEXTS, prompt_name=name, convert_to_tensor=True))
        for name in [None, "query", "document", "other"]
    }
    return answered(sentence_transformers, answers) | stored


def dense(inputs: int, outputs: int, is_plain: bool) -> Fields:
    plain = {"activation_function": "torch.nn.modules.linear.Identity"} if is_plain else {}
    return {"in_features": inputs, "out_features": outputs, "bias": not is_plain, **plain}


MODULES = "sentence_transformers.models"
TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "pad_token": "<pad>",
    "eos_token": "</s>",
}
RECORDERS: dict[str, Callable[[Path], Fields]] = {
    **{name: partial(each_pooling, name) for name in SETTINGS if name != "gemma3_text"},
    **{
        f"{name}_reranker": partial(cross_encoder, name)
        for name in ["bert", "xlm-roberta", "modernbert"]
    },
    "modernbert_mean_reranker": partial(
        cross_encoder,
        "modernbert",
        classifier_pooling="mean",
        norm_bias=True,
        attention_bias=True,
        mlp_bias=True,
        classifier_bias=True,
    ),
    "qwen3-reranker": causal_reranker,
    "gemma_pipeline": partial(
        pipeline,
        "gemma3_text",
        {"include_prompt": True, "default": None},
        [dense(64, 96, True), dense(96, 64, True), None],
    ),
    "qwen3_pipeline": partial(
        pipeline,
        "qwen3",
        {"include_prompt": False, "default": "other"},
        [None, dense(64, 24, False)],
    ),
    "bert_pipeline": partial(
        pipeline, "bert", {"include_prompt": False, "default": "other"}, [dense(64, 24, False)]
    ),
}


def main() -> None:
    FIXTURES.mkdir(parents=True, exist_ok=True)
    for name, record in RECORDERS.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            fields = record(Path(folder))
        body = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in fields.items())
        (FIXTURES / f"{name}.json").write_text(f"{{\n{body}\n}}\n")


if __name__ == "__main__":
    main()
