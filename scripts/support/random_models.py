"""Tiny random checkpoints of real families, in the shapes of the Rust tests' fixtures."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from support.harness import ROOT, Server
from support.samples import CHAT
from support.tiny_models import TEMPLATE, write_tokenizer

# One for each kind of cache that cannot simply be cut at a page, MLA, and an indexer's.
FAMILIES = {
    "hybrid": "qwen3_5",
    "mamba": "nemotron_h",
    "windowed": "gemma4",
    "mla": "deepseek_v3",
    "sparse": "qwen4_exp",
}


def random_tensors(fixture: dict[str, Any], noise: float = 0.0) -> bytes:
    """`noise` is how far the weights stray from the usual ones, in standard deviations."""
    usual, stray = np.random.default_rng(0), np.random.default_rng(1)
    tensors = {}
    for names, (_, shape, mean, deviation) in fixture["tensors"].items():
        for parts in itertools.product(*(part.split("|") for part in names.split("."))):
            draw = (usual.normal(size=shape) + noise * stray.normal(size=shape)) / np.hypot(
                1, noise
            )
            tensors[".".join(parts)] = (mean + deviation * draw).astype(np.float32)
    return save(tensors)


def write_random(folder: Path, kind: str, noise: float = 0.0, template: str = TEMPLATE) -> Path:
    fixture = json.loads((ROOT / f"crates/models/fixtures/{FAMILIES[kind]}.json").read_text())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(random_tensors(fixture, noise))
    (folder / "config.json").write_text(json.dumps(fixture["config"]))
    write_tokenizer(folder, [], template)
    return folder


def greedy_chat(server: Server, messages: list[Any], tokens: int) -> tuple[Any, Any]:
    """A reply of exactly so many tokens with their logprobs, and its usage."""
    settings = {"temperature": 0, "ignore_eos": True, "logprobs": True, "max_tokens": tokens}
    answer = server.post(CHAT, messages=messages, **settings)
    assert answer["usage"]["completion_tokens"] == tokens
    return answer["choices"][0], answer["usage"]
