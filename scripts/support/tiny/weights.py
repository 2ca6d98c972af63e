"""Seeded weights, drawn exactly as `kiln_program::Random` draws them."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from .cases import Config

# The RMS of uniformly drawn E2M1 and E4M3 codes.
E2M1_RMS, E4M3_RMS = 2.93, 108.0


class Recipe(NamedTuple):
    """A tensor of uniform numbers. Those of an integer type are drawn a byte at a time."""

    dtype: str
    shape: list[int]
    mean: float
    deviation: float


def uniform(name: str, count: int, mean: float, deviation: float) -> np.ndarray:
    """SplitMix64, seeded by the FNV-1a hash of the name."""
    seed = 0xCBF29CE484222325
    for byte in name.encode():
        seed = (seed ^ byte) * 0x100000001B3 % 2**64
    bits = np.uint64(seed) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(
        0x9E3779B97F4A7C15
    )
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    unit = ((bits ^ bits >> 31) >> 40).astype(np.float32) / np.float32(2**24)
    return np.float32(mean) + (unit - 0.5) * np.sqrt(np.float32(12)) * np.float32(deviation)


def tensor(name: str, recipe: Recipe) -> torch.Tensor:
    count = math.prod(recipe.shape) * (4 if recipe.dtype == "U32" else 1)
    numbers = torch.from_numpy(uniform(name, count, recipe.mean, recipe.deviation))
    if recipe.dtype == "BF16":
        return numbers.bfloat16().reshape(recipe.shape)
    codes = numbers.clamp(0, 255).byte()
    codes[codes % 128 == 127] -= 1  # NaN in E4M3
    return (codes.view(torch.uint32) if recipe.dtype == "U32" else codes).reshape(recipe.shape)


def matrix_deviation(name: str, inputs: int, model_type: str) -> float:
    """Sharp attention makes positions matter. Weak experts make a near tie in a router cheap."""
    gain = 1.0
    if any(part in name for part in (".q_proj", ".k_proj", ".qkv_proj", ".q_b_proj")):
        gain = 1.3
    elif ".ngram_embedding." in name:
        return 0.1
    elif ".out_proj" in name:
        gain = 0.4  # recurrent layers amplify rounding
    elif re.search(r"\.(experts\.|switch_).*(down_proj|w2|fc2)|moe\.output_linear", name):
        gain = 0.05 if model_type == "gpt_oss" else 0.3
    elif model_type == "gpt_oss" and ".experts." in name:
        gain = 4.0  # so that the gate reaches its clamp
    return gain / math.sqrt(inputs)


def vector_spread(name: str, config: Config) -> tuple[float, float]:
    if name.endswith("A_log"):
        return -2.0, 1.0
    if name.endswith("sinks"):
        return 3.0, 1.0
    if name.endswith("bias"):
        return 0.0, 0.2
    family, gain = config["model_type"], 1.0
    if family.startswith("gemma4"):
        # It does not scale its scores, and it norms the sum of its experts.
        gain = 0.4 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1.0
        gain = 0.15 if "post_feedforward_layernorm_2" in name else gain
    unconverted = "quantization" not in config and "linear_attn" not in name
    is_hybrid = family.startswith(("qwen3_5", "qwen3_next"))
    offset = 1.0 if family.startswith(("gemma2", "gemma3")) or (is_hybrid and unconverted) else 0.0
    if family.startswith("qwen4") and "linear_attn" not in name:
        offset = 1.0
    if name.endswith(("model.norm.weight", "embedding_norm.weight", "mixer.hc_norm.weight")):
        return 0.0 - offset, 1.0  # without mixed signs, a tied model only repeats its input
    return gain - offset, 0.2 * gain


def scale_spread(name: str, shape: list[int], config: Config) -> tuple[float, float]:
    """Of a quantized module's scales or biases, such that its weights come out as floats would."""
    settings = config.get("quantization", {"mode": "mxfp4", "group_size": 32})
    settings = settings.get(name.rpartition(".")[0], settings)
    deviation = matrix_deviation(name, shape[-1] * settings["group_size"], config["model_type"])
    match settings.get("mode", "affine"):
        case "affine":
            levels = 2 ** settings["bits"]
            step = deviation * math.sqrt(12) / levels
            mean = step if name.endswith("scales") else -step * (levels - 1) / 2
            return mean, abs(mean) / 20
        case "nvfp4":
            return 8 * (7 + math.log2(deviation / E2M1_RMS)), 1.0
        case mode:
            return 127.5 + math.log2(deviation / (E2M1_RMS if mode == "mxfp4" else E4M3_RMS)), 0.4


def recipe_for(name: str, dtype: str, shape: list[int], config: Config) -> Recipe:
    if name.endswith(("scales", ".biases")):
        spread = scale_spread(name, shape, config)
    elif dtype in ("U8", "U32"):
        spread = 128.0, 73.9
    elif len(shape) < 2 or name.endswith("bias"):
        spread = vector_spread(name, config)
    else:
        inputs = math.prod(shape[1:]) if "conv" in name or len(shape) > 3 else shape[-1]
        spread = 0.0, matrix_deviation(name, inputs, config["model_type"])
    mean, deviation = (float(f"{number:.4g}") for number in spread)
    return Recipe(dtype if dtype in ("U8", "U32") else "BF16", shape, mean, deviation)


def read_recipes(folder: Path) -> dict[str, Recipe]:
    """A recipe for each tensor that the checkpoint has, but for tables of whole numbers."""
    config = json.loads((folder / "config.json").read_text())
    with safe_open(folder / "model.safetensors", "pt") as file:
        names = file.keys()
        stored = {name: file.get_slice(name) for name in names}
        stored = {name: part for name, part in stored.items() if part.get_dtype() != "I64"}
        return {n: recipe_for(n, s.get_dtype(), s.get_shape(), config) for n, s in stored.items()}


def write(folder: Path, recipes: dict[str, Recipe], salt: str = "") -> None:
    tensors = {name: tensor(salt + name, recipe) for name, recipe in recipes.items()}
    if (folder / "model.safetensors").exists():
        stored = load_file(folder / "model.safetensors")
        tensors |= {name: it.clone() for name, it in stored.items() if it.dtype == torch.int64}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
