#!/usr/bin/env python3
"""Records tiny embedders and rerankers, and what transformers gives for them, for crates/kiln.

As in make_fixtures.py, no weights are recorded.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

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
# Each family's own settings, and its template for a pair.
FAMILIES: dict[str, tuple[dict[str, int], str]] = {
    "bert": ({"type_vocab_size": 2}, "<s> $A </s> $B:1 </s>:1"),
    "xlm-roberta": ({"type_vocab_size": 1, "pad_token_id": 1}, "<s> $A </s> </s> $B </s>"),
}


def make_tokenizer(pair: str) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair=pair, special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return tokenizer


def recipe(name: str, shape: list[int]) -> weights.Recipe:
    if len(shape) == 2:
        return weights.Recipe("BF16", shape, 0.0, 1.0 if "embeddings" in name else 0.15)
    return weights.Recipe("BF16", shape, float(name.endswith("LayerNorm.weight")), 0.2)


def record(family: str, reranks: bool, folder: Path) -> dict[str, Any]:
    settings, pair = FAMILIES[family]
    kind = transformers.AutoModelForSequenceClassification if reranks else transformers.AutoModel
    model = kind.from_config(transformers.AutoConfig.for_model(family, **SHAPE, **settings))
    model.save_pretrained(folder)
    recipes = {name: recipe(name, list(it.shape)) for name, it in model.state_dict().items()}
    weights.write(folder, recipes)
    model, tokenizer = kind.from_pretrained(folder, dtype=torch.float32), make_tokenizer(pair)

    def run(text: str, second: str | None = None) -> Any:
        framed = tokenizer.encode(text, second)
        return model(torch.tensor([framed.ids]), token_type_ids=torch.tensor([framed.type_ids]))

    if reranks:
        answers = {"scores": torch.cat([run(QUERY, text).logits[0] for text in TEXTS]).sigmoid()}
    else:
        rows = [run(text).last_hidden_state[0] for text in TEXTS]
        pooled = {
            "cls": [own[0] for own in rows],
            "mean": [own.mean(0) for own in rows],
            "max": [own.amax(0) for own in rows],
            "lasttoken": [own[-1] for own in rows],
        }
        # Their first numbers, as `dimensions` keeps them.
        answers = {
            mode: torch.nn.functional.normalize(torch.stack(vectors)[:, :8]).flatten()
            for mode, vectors in pooled.items()
        }
    return {
        "computed_by": f"transformers {transformers.__version__}",
        "query": QUERY,
        "texts": TEXTS,
        "answers": {key: it.double().round(decimals=5).tolist() for key, it in answers.items()},
        "files": {
            "config.json": json.loads((folder / "config.json").read_text()),
            "tokenizer.json": json.loads(tokenizer.to_str()),
        },
        "tensors": fold(recipes),
    }


def main() -> None:
    FIXTURES.mkdir(parents=True, exist_ok=True)
    for family in FAMILIES:
        for reranks in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                fields = record(family, reranks, Path(folder))
            body = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in fields.items())
            name = f"{family}_reranker" if reranks else family
            (FIXTURES / f"{name}.json").write_text(f"{{\n{body}\n}}\n")


if __name__ == "__main__":
    main()
