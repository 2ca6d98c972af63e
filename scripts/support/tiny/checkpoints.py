"""Writes a case as a folder. The tensors' names and shapes are those that the libraries save."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from mlx_lm import utils as mlx_utils
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from . import weights
from .cases import VOCABULARY, Case, Config
from .weights import Recipe


def read_config(folder: Path) -> Config:
    return json.loads((folder / "config.json").read_text())


def write_config(folder: Path, config: Config) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def write(case: Case, folder: Path, salt: str = "") -> None:
    """Hugging Face's layout. The salt changes the weights."""
    config = {"architectures": [case.architecture]} | case.config
    folder.mkdir(parents=True)
    write_config(folder, config)
    architecture = getattr(transformers, case.architecture)
    model = architecture(transformers.AutoConfig.from_pretrained(folder)).to(torch.bfloat16)
    model.save_pretrained(folder, save_original_format=case.layout != "fused")
    recipes = weights.read_recipes(folder)
    if case.layout == "mxfp4":
        recipes = with_packed_experts(recipes, config)
        unpacked = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
        config["quantization_config"] = {
            "quant_method": "mxfp4",
            "modules_to_not_convert": unpacked,
        }
    if case.layout != "resaved":
        write_config(folder, config)
    weights.write(folder, recipes, salt)
    write_tokenizer(folder)


def with_packed_experts(recipes: dict[str, Recipe], config: Config) -> dict[str, Recipe]:
    packed = dict(recipes)
    for name in recipes:
        if name.endswith("_proj"):
            experts, inputs, outputs = packed.pop(name).shape
            groups = [experts, outputs, inputs // 32]
            for part, shape in ((f"{name}_scales", groups), (f"{name}_blocks", [*groups, 16])):
                packed[part] = weights.recipe_for(part, "U8", shape, config)
    return packed


def write_tokenizer(folder: Path) -> None:
    """Each token spells its own id, so that a reply's text gives its tokens."""
    tokenizer = Tokenizer(models.BPE({f"t{token}": token for token in range(VOCABULARY)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def convert(source: Path, folder: Path, bits: int = 4, **options: Any) -> None:
    """What `mlx_lm.convert` does, without its need of a real tokenizer."""
    model, config = mlx_utils.load_model(source)
    model, config = mlx_utils.quantize_model(model, config, 64, bits, **options)
    mlx_utils.save_model(folder, model)
    mlx_utils.save_config(config, folder / "config.json")
    shutil.copy(source / "tokenizer.json", folder)
