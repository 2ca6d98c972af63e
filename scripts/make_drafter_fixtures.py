#!/usr/bin/env python3
"""Records the fixtures of crates/kiln/tests/drafters: a drafter for one of the models' fixtures,
and the logits that its reference gives in three rounds of three tokens.

    pip install torch transformers accelerate 'mlx[cpu]' mlx-lm mlx-vlm dflash
    scripts/make_drafter_fixtures.py [CASE...]

Each drafted token is fed as the text has it. No weights are recorded.
"""

import itertools
import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from random import Random
from typing import Any

import mlx.core as mx
import torch
import transformers
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from mlx_vlm.speculative.drafters.qwen3_5_mtp.config import Qwen3_5MTPConfig
from mlx_vlm.speculative.drafters.qwen3_5_mtp.qwen3_5_mtp import Qwen3_5MTPDraftModel
from safetensors.torch import save_file
from transformers.modeling_layers import MtpLayer

from make_fixtures import FIXTURES as MODELS
from make_fixtures import fold
from support.tiny import checkpoints, weights
from support.tiny.cases import VOCABULARY, Config
from support.tiny.weights import Recipe

FIXTURES = Path(__file__).parent.parent / "crates/kiln/fixtures/drafters"
# The index of the newest token in each round.
ROUNDS, DEPTH, TOKENS = (40, 43, 47), 3, 52
# Every so many logits of a row are recorded.
STRIDE = 40

Recipes = dict[str, Recipe]
Rows = list[list[float]]


@dataclass
class Target:
    config: Config
    recipes: Recipes
    scratch: Path

    @classmethod
    def named(cls, name: str, scratch: Path) -> "Target":
        recorded = json.loads((MODELS / f"{name}.json").read_text())
        recipes = {
            ".".join(steps): Recipe(*recipe)
            for names, recipe in recorded["tensors"].items()
            for steps in itertools.product(*(step.split("|") for step in names.split(".")))
        }
        return cls(recorded["config"], recipes, scratch)

    @property
    def text(self) -> Config:
        return self.config.get("text_config", self.config)

    def load(self, changes: Config | None = None, more: Config | None = None) -> Any:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        checkpoints.write_config(folder, self.config | (changes or {}))
        save_file(drawn(self.recipes) | (more or {}), folder / "model.safetensors")
        architecture = getattr(transformers, self.config["architectures"][0])
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return architecture.from_pretrained(folder, dtype=torch.float32, **options)

    def recipe(self, name: str, *shape: int) -> Recipe:
        return weights.recipe_for(name, "BF16", list(shape), self.config)

    def head(self, layer: int, prefix: str, names: list[str]) -> Recipes:
        """A copy of one of its layers, a projection and three norms."""
        step, width = f"layers.{layer}.", self.text["hidden_size"]
        own = {n: r for n, r in self.recipes.items() if step in n and "vis" not in n}
        recipes = {prefix + name.partition(step)[2]: recipe for name, recipe in own.items()}
        recipes[names[0]] = self.recipe(names[0], width, 2 * width)
        return recipes | {name: self.recipe(name, width) for name in names[1:]}


@dataclass
class Recorded:
    library: str
    recipes: Recipes
    # For the tokens up to the newest and the drafted ones, a row for each depth.
    draft: Callable[[torch.Tensor, int], Rows]
    # Of a drafter that has a repository of its own.
    config: Config | None = None


def drawn(recipes: Recipes) -> dict[str, torch.Tensor]:
    return {name: weights.tensor(name, recipe) for name, recipe in recipes.items()}


def sampled(logits: torch.Tensor) -> list[float]:
    return logits.flatten()[::STRIDE].tolist()


def chained(model: Any, layer: Callable[..., torch.Tensor]) -> Callable[[torch.Tensor, int], Rows]:
    """`layer` takes the embeddings from the second token on, and the state before each."""

    def draft(tokens: torch.Tensor, newest: int) -> Rows:
        states, rows = model.get_decoder()(tokens[:, :newest]).last_hidden_state, []
        for depth in range(DEPTH):
            embedded = model.get_input_embeddings()(tokens[:, 1 : newest + depth + 1])
            states = torch.cat([states, layer(embedded, states)[:, -1:]], dim=1)
            rows.append(sampled(model.lm_head(states[:, -1])))
        return rows

    return draft


def by_mtp_layer(target: Target, recipes: Recipes, prefix: str, names: list[str]) -> Recorded:
    """transformers loads the head's layer as one more of the model's own."""
    count, tensors = target.text["num_hidden_layers"], drawn(recipes)
    model, own = target.load(), {n: t for n, t in tensors.items() if n not in names}
    changes: Config = {"num_hidden_layers": count + 1}
    if target.config["model_type"] == "qwen3_next":
        changes["layer_types"] = [*model.config.layer_types, "full_attention"]
    more = {name.replace(prefix, f"model.layers.{count}."): it for name, it in own.items()}
    longer = target.load(changes, more).get_decoder()
    block = longer.layers[-1]
    head = MtpLayer(longer.config, type(block), type(longer.norm), count)
    head.mtp_block = block
    modules: list[Any] = [head.eh_proj, head.enorm, head.hnorm, head.post_norm]
    for module, name in zip(modules, names, strict=True):
        module.weight.data = tensors[name].float()

    def layer(embedded: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(1, states.shape[1] + 1)[None]
        mask = torch.full((states.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        return head(embedded, states, longer.rotary_emb(states, positions), mask, positions, None)

    return Recorded("transformers", recipes, chained(model, layer))


QWEN = [f"mtp.{it}.weight" for it in ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")]


def qwen_next(target: Target) -> Recorded:
    return by_mtp_layer(target, target.head(1, "mtp.layers.0.", QWEN), "mtp.layers.0.", QWEN)


def deepseek(target: Target) -> Recorded:
    prefix = "model.layers.2."
    names = [f"{prefix}{it}.weight" for it in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
    return by_mtp_layer(target, target.head(1, prefix, names), prefix, names)


def qwen(target: Target) -> Recorded:
    recipes = target.head(1, "mtp.layers.0.", QWEN)
    text = {key: value for key, value in target.text.items() if key != "layer_types"}
    head = Qwen3_5MTPDraftModel(Qwen3_5MTPConfig.from_dict({"text_config": text}))
    tensors = {name: mx.array(it.float().numpy()) for name, it in drawn(recipes).items()}
    head.load_weights(list(head.sanitize(tensors).items()))

    def layer(embedded: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        positions = mx.arange(1, states.shape[1] + 1)[None]
        inputs = (mx.array(it.numpy()) for it in (embedded, states))
        return torch.tensor(head._forward_hidden(*inputs, None, positions).tolist())

    return Recorded("mlx-vlm", recipes, chained(target.load(), layer))


def fill(module: torch.nn.Module, config: Config, stored: Callable[[str], str]) -> Recipes:
    """Draws a module's weights, and returns their recipes under their stored names."""
    recipes = {}
    for name, parameter in module.named_parameters():
        recipe = weights.recipe_for(name, "BF16", list(parameter.shape), config)
        if name.endswith("base_kernel"):
            recipe = recipe._replace(mean=0.5, deviation=0.3)
        elif "codebook" in name:
            recipe = recipe._replace(deviation=0.5)
        recipes[stored(name)] = recipe
        parameter.data = weights.tensor(stored(name), recipe).float()
    return recipes


def assistant(target: Target) -> Recorded:
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    text: Config = target.text | {"hidden_size": 64, "num_hidden_layers": 3, "layer_types": kinds}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": False, "enable_moe_block": False}
    config = {"model_type": "gemma4_assistant", "text_config": text}
    config["backbone_hidden_size"] = target.text["hidden_size"]
    head = transformers.Gemma4AssistantForCausalLM(
        transformers.Gemma4AssistantConfig(**json.loads(json.dumps(config)))
    ).eval()
    recipes, decoder = fill(head, config, str), target.load().get_decoder()
    for index, layer in enumerate(head.model.layers):
        name = f"model.layers.{index}.layer_scalar"
        recipes[name] = target.recipe(name, 1)
        layer.layer_scalar = weights.tensor(name, recipes[name]).float()

    def draft(tokens: torch.Tensor, newest: int) -> Rows:
        before = decoder(tokens[:, :newest], use_cache=False, return_shared_kv_states=True)
        shared, state, rows = dict(before.shared_kv_states), before.last_hidden_state[:, -1:], []
        # A cache that has decoded its last token holds just the window.
        window = text["sliding_window"]
        shared[kinds[0]] = tuple(part[:, :, -window:] for part in shared[kinds[0]])
        for depth in range(DEPTH):
            embedded = decoder.embed_tokens(tokens[:, newest + depth, None])
            result = head(
                inputs_embeds=torch.cat([embedded, state], dim=-1),
                position_ids=torch.tensor([[newest]]),
                shared_kv_states=shared,
            )
            state = result.last_hidden_state
            rows.append(sampled(result.logits))
        return rows

    return Recorded("transformers", recipes, draft, config)


def dflash(target: Target, taps: list[int], own: Config, fields: Config) -> Recorded:
    config: Config = {"model_type": "qwen3", "num_hidden_layers": 2, "intermediate_size": 128}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    config |= {"hidden_size": target.text["hidden_size"], "vocab_size": VOCABULARY}
    config |= {"num_target_layers": target.text["num_hidden_layers"], "rope_theta": 500.0}
    config |= {"dflash_config": {"target_layer_ids": taps, "mask_token_id": 7} | own}
    config |= {"block_size": 8} | fields
    kind = DFlash2DraftModel if "selector_rank" in own else DFlashDraftModel
    head, model = kind(transformers.Qwen3Config(**config)).eval(), target.load()
    recipes = fill(head, config, lambda name: name.replace("codebook.weight", "codebook"))

    def draft(tokens: torch.Tensor, newest: int) -> Rows:
        states = model.get_decoder()(tokens[:, :newest], output_hidden_states=True).hidden_states
        block = torch.tensor([[int(tokens[0, newest])] + [head.mask_token_id] * DEPTH])
        hidden = head(
            position_ids=torch.arange(newest + DEPTH + 1)[None],
            noise_embedding=model.get_input_embeddings()(block),
            target_hidden=torch.cat([states[layer + 1] for layer in taps], dim=-1),
        )[:, 1:]
        rows = [sampled(row) for row in head.compute_logits(hidden, model.lm_head)[0]]
        for depth in range(DEPTH if kind is DFlash2DraftModel else 0):
            before, row = tokens[:, newest + depth], hidden[:, depth, None]
            shares = head.propose(row, before, model.lm_head, 1.0)[2]
            rows.append(shares.flatten().log().sort(descending=True).values.tolist())
        return rows

    return Recorded("dflash", recipes, draft, config)


def dflash2(target: Target) -> Recorded:
    own = {"selector_rank": 32, "selector_top_k": 4, "conv_kernel_size": 2, "conv_group_size": 16}
    fields: Config = {"layer_types": ["sliding_attention", "full_attention"]}
    fields |= {"use_sliding_window": True, "sliding_window": 19}
    fields |= {"output_multiplier": 1.5, "final_logit_softcapping": 9.0}
    return dflash(target, [0, 2], own, fields)


CASES: dict[str, tuple[str, Callable[[Target], Recorded]]] = {
    "qwen3_5_mtp": ("qwen3_5", qwen),
    "qwen3_5_moe_mtp": ("qwen3_5_moe", qwen),
    "qwen3_next_mtp": ("qwen3_next", qwen_next),
    "deepseek_v3_mtp": ("deepseek_v3", deepseek),
    "glm4_moe_mtp": ("glm4_moe", deepseek),
    "glm4_moe_lite_mtp": ("glm4_moe_lite", deepseek),
    "gemma4_assistant": ("gemma4", assistant),
    "gemma4_moe_assistant": ("gemma4_moe", assistant),
    "dflash": ("qwen3_5", lambda target: dflash(target, [0, 1], {}, {})),
    "dflash2": ("gemma4_moe", dflash2),
}


def record(name: str, scratch: Path) -> None:
    model, make = CASES[name]
    case = make(Target.named(model, scratch))
    tokens = Random(name).choices(range(3, VOCABULARY), k=TOKENS)
    rows = [row for newest in ROUNDS for row in case.draft(torch.tensor([tokens]), newest)]
    fields = {
        "computed_by": f"{case.library} {version(case.library)}",
        "model": model,
        "config": case.config,
        "tokens": tokens,
        "logits": [[round(logit, 4) for logit in row] for row in rows],
    }
    lines = [f' "{key}": {json.dumps(value, allow_nan=False)},' for key, value in fields.items()]
    tensors = ",\n".join(f'  "{key}": {json.dumps(it)}' for key, it in fold(case.recipes).items())
    text = "\n".join(["{", *lines, ' "tensors": {', tensors, " }", "}\n"])
    (FIXTURES / f"{name}.json").write_text(text)
    print(name)


def main() -> None:
    FIXTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for name in sys.argv[1:] or CASES:
            record(name, Path(scratch))


if __name__ == "__main__":
    main()
