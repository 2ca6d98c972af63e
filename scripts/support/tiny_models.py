"""Writes tiny checkpoints with a byte-level tokenizer: scripted ones, and a random hybrid."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
MARKERS = ["<think>", "</think>"]
VOCABULARY = 320
CONTEXT = 32768

# ChatML with thinking and Hermes-style calls.
TEMPLATE = r"""
{%- if tools %}
  {{- '<|im_start|>system\nCall a tool with <tool_call>\n' }}
  {{- '{"name": NAME, "arguments": OBJECT}\n</tool_call>. Tools:\n' }}
  {%- for tool in tools %}{{- tool | tojson }}{{- '\n' }}{%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\n' }}
  {%- if message.reasoning_content %}
    {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
  {%- endif %}
  {{- message.content or '' }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson }}{{- '}\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{- '<think>\n\n</think>\n\n' }}{%- endif %}
{%- endif %}
"""

# Knows no tools, and takes only an opening system message and then turns that alternate.
STRICT_TEMPLATE = r"""
{%- set opening = 1 if messages[0].role == 'system' else 0 %}
{%- for message in messages %}
  {%- set role = ['user', 'assistant'][(loop.index0 - opening) % 2] %}
  {%- if loop.index0 >= opening and message.role != role %}
    {{- raise_exception('Roles must alternate.') }}
  {%- endif %}
  {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\n' }}{%- endif %}
"""


def spell(piece: str | bytes) -> str:
    """As a byte-level vocabulary does: visible bytes as themselves, the rest from U+0100 on."""
    hidden = [*range(33), *range(127, 161), 173]
    data = piece.encode() if isinstance(piece, str) else piece
    return "".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in data)


def write_tokenizer(folder: Path, pieces: Sequence[str | bytes], template: str) -> dict[str, int]:
    """A byte's id is its value. No merge leads to a piece, so text never encodes to one."""
    names = [spell(bytes([byte])) for byte in range(256)] + CONTROL_TOKENS + MARKERS
    names = list(dict.fromkeys(names + [spell(piece) for piece in pieces]))
    names += [f"<unused{index}>" for index in range(len(names), VOCABULARY)]
    vocabulary = {name: index for index, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|im_end|>", "chat_template": template.strip()}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return vocabulary


def write_model(folder: Path, config: dict[str, Any], weights: dict[str, Any]) -> Path:
    shared = {
        "vocab_size": VOCABULARY,
        "max_position_embeddings": CONTEXT,
        "rope_theta": 10000.0,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "intermediate_size": 64,
        "eos_token_id": [256 + CONTROL_TOKENS.index(end) for end in CONTROL_TOKENS[1:]],
    }
    (folder / "config.json").write_text(json.dumps(shared | config))
    tensors = {f"{name}.weight": values.astype(np.float32) for name, values in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_scripted(
    folder: Path,
    script: Sequence[str | bytes],
    *,
    end: str = "<|im_end|>",
    template: str = TEMPLATE,
    margin: float = 40.0,
    generation_config: dict[str, Any] | None = None,
) -> Path:
    """A Llama that answers every prompt with `script`, one token a piece, and then `end`.

    Embeddings are one-hot and the layer adds nothing, so a token alone decides the next one: its
    logit is `margin`, and all others are 0. That is why no piece may repeat or end a prompt.
    """
    vocabulary = write_tokenizer(folder, script, template)
    tokens = [vocabulary[spell(piece)] for piece in [*script, end]]
    assert len(set(tokens)) == len(tokens), "a piece repeats"
    following = np.full(VOCABULARY, tokens[0])
    following[tokens[:-1]] = tokens[1:]
    width, layer = VOCABULARY, "model.layers.0"
    weights = {
        "model.embed_tokens": np.eye(width),
        "model.norm": np.full(width, width**-0.5),
        "lm_head": margin * np.eye(width)[following].T.copy(),
        f"{layer}.input_layernorm": np.ones(width),
        f"{layer}.post_attention_layernorm": np.ones(width),
    }
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"]:
        weights[f"{layer}.{name}_proj"] = np.zeros((64, width))
    for name in ["self_attn.o", "mlp.down"]:
        weights[f"{layer}.{name}_proj"] = np.zeros((width, 64))
    if generation_config:
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "num_hidden_layers": 1,
        "rms_norm_eps": 1e-12,
        "tie_word_embeddings": False,
    }
    return write_model(folder, config, weights)


def write_hybrid(folder: Path) -> Path:
    """An LFM2 with random weights: convolution state in slots, and attention in pages."""
    write_tokenizer(folder, [], TEMPLATE)
    random, width = np.random.default_rng(0), 64
    layer_types = ["conv", "full_attention", "conv"]
    shapes: dict[str, tuple[int, ...]] = {
        "model.embed_tokens": (VOCABULARY, width),
        "model.embedding_norm": (width,),
    }
    for index, kind in enumerate(layer_types):
        layer: dict[str, tuple[int, ...]] = {"operator_norm": (width,), "ffn_norm": (width,)}
        layer |= {f"feed_forward.w{number}": (width, width) for number in (1, 2, 3)}
        if kind == "conv":
            layer |= {"conv.in_proj": (3 * width, width), "conv.conv": (width, 1, 3)}
            layer |= {"conv.out_proj": (width, width)}
        else:
            layer |= {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
            layer |= {f"self_attn.{name}_layernorm": (width,) for name in ("q", "k")}
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    weights = {
        name: np.ones(shape) if len(shape) == 1 else random.normal(0, shape[-1] ** -0.5, shape)
        for name, shape in shapes.items()
    }
    config = {
        "model_type": "lfm2",
        "hidden_size": width,
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        "conv_L_cache": 3,
        "conv_bias": False,
        "block_auto_adjust_ff_dim": False,
        "norm_eps": 1e-5,
        "tie_word_embeddings": True,
    }
    return write_model(folder, config, weights)
