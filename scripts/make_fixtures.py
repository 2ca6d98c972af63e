#!/usr/bin/env python3
"""Records the fixtures of crates/models: a config, tensor shapes and expected values for each case.

    pip install torch transformers accelerate 'mlx[cpu]' mlx-lm
    scripts/make_fixtures.py [CASE...]

No weights are recorded. The Rust tests draw the same ones from each tensor's name.
"""

import itertools
import json
import re
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from random import Random
from typing import Any

from support.tiny import cases, checkpoints, references, weights
from support.tiny.weights import Recipe

FIXTURES = Path(__file__).parent.parent / "crates/models/fixtures"
TOKENS = 48
# Families whose MLX layout differs from Hugging Face's also get a fixture in that layout.
ALSO_IN_MLX = ["qwen3_next", "qwen3_5_moe", "gemma4_moe", "deepseek_v2", "deepseek_v3"]
ALSO_IN_MLX += ["gpt_oss_mxfp4", "lfm2", "gemma3_multimodal"]
ALSO_IN_MLX += ["laguna", "lfm2_moe", "mixtral", "nemotron_h", "granitemoehybrid"]
ALSO_IN_MLX += ["granitemoehybrid_dense"]
FORMATS = [
    *({"bits": bits, "group_size": 32 << bits % 3} for bits in (2, 3, 4, 5, 6, 8)),
    {"mode": "mxfp4", "bits": 4, "group_size": 32},
    {"mode": "mxfp8", "bits": 8, "group_size": 32},
    {"mode": "nvfp4", "bits": 4, "group_size": 16},
]


def fold(recipes: dict[str, Recipe]) -> dict[str, Recipe]:
    """Writes names that differ only in their numbers once: `layers.0|1.mlp.experts.0|1|2.up`."""
    numbers: dict[tuple[str, str], list[list[str]]] = {}
    for name, recipe in recipes.items():
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "{}", name)
        numbers.setdefault((pattern, json.dumps(recipe)), []).append(re.findall(r"\.(\d+)\.", name))
    folded = {}
    for (pattern, text), found in numbers.items():
        axes = [sorted(set(axis), key=int) for axis in zip(*found, strict=True)]
        if len(list(itertools.product(*axes))) != len(found):
            raise ValueError(f"the tensors named {pattern} do not form a grid")
        folded[pattern.format(*("|".join(axis) for axis in axes))] = json.loads(text)
    return folded


def record(name: str, folder: Path, library: str) -> None:
    score: Callable[[Path, list[int]], list[float]]
    score = references.by_mlx if library == "mlx-lm" else references.by_transformers
    recipes = weights.read_recipes(folder)
    weights.write(folder, recipes)
    tokens = Random(name).choices(range(3, cases.VOCABULARY), k=TOKENS)
    config = checkpoints.read_config(folder)
    if "quantization" in config:
        del config["quantization_config"]  # a copy
    fields: dict[str, Any] = {
        "computed_by": f"{library} {version(library)}",
        "config": config,
        "tokens": tokens,
        "logprobs": [round(logprob, 5) for logprob in score(folder, tokens)],
    }
    lines = [f' "{key}": {json.dumps(value, allow_nan=False)},' for key, value in fields.items()]
    tensors = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in fold(recipes).items())
    text = "\n".join(["{", *lines, ' "tensors": {', tensors, " }", "}\n"])
    (FIXTURES / f"{name}.json").write_text(text)
    print(name)


def record_case(name: str, scratch: Path) -> None:
    case, folder, converted = cases.draw(name, seed=0), scratch / name, scratch / f"{name}_mlx"
    checkpoints.write(case, folder)
    record(name, folder, "transformers")
    if name in ALSO_IN_MLX:
        checkpoints.write_config(folder, checkpoints.read_config(folder) | case.for_mlx)
        checkpoints.convert(folder, converted)
        record(converted.name, converted, "mlx-lm")


def record_formats(scratch: Path) -> None:
    """One model whose modules take turns at each format, so that even Q, K and V differ."""
    case, formats = cases.draw("llama", seed=0), itertools.cycle(FORMATS)
    case.config |= {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    checkpoints.write(case, scratch / "floats")
    checkpoints.convert(
        scratch / "floats", scratch / "mix", quant_predicate=lambda *_: next(formats)
    )
    record("llama_formats_mlx", scratch / "mix", "mlx-lm")


def main() -> None:
    FIXTURES.mkdir(exist_ok=True)
    names = sys.argv[1:] or list(cases.CASES)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            record_case(name, Path(scratch))
        if "llama" in names:
            record_formats(Path(scratch))


if __name__ == "__main__":
    main()
