"""The log-probability of each token but the first, in float32, by the defining libraries."""

from pathlib import Path

import mlx.core as mx
import torch
import transformers
from mlx_lm.utils import load_model
from transformers.utils.quantization_config import Mxfp4Config

from .cases import Config
from .checkpoints import read_config

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# On a CPU, mlx would run a C++ compiler for each new shape.
mx.disable_compile()


def by_transformers(folder: Path, tokens: list[int]) -> list[float]:
    config = read_config(folder)
    options: Config = {"attn_implementation": "eager", "experts_implementation": "eager"}
    if "quantization_config" in config:
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    model, faults = getattr(transformers, config["architectures"][0]).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    if any(faults.values()):
        raise ValueError(f"transformers does not load {folder} cleanly: {faults}")
    # Unpacked experts arrive in bfloat16, and a quantized model refuses to be cast as a whole.
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    with torch.no_grad():
        rows = model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
    return rows[range(len(tokens) - 1), tokens[1:]].tolist()


def by_mlx(folder: Path, tokens: list[int]) -> list[float]:
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    logits = model(mx.array([tokens]))[0]
    rows = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    return [rows[row, token].item() for row, token in enumerate(tokens[1:])]
