"""Converts a tiny checkpoint with llama.cpp's own converter.

`KILN_LLAMA_CPP` is llama.cpp's source. Its converter refuses tokenizers that it does not know, so
only the writing of the vocabulary is replaced.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

SOURCE = Path(os.environ["KILN_LLAMA_CPP"])
sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]

import conversion  # noqa: E402
import convert_hf_to_gguf  # noqa: E402

from . import cases, checkpoints  # noqa: E402

# GGUF has no key for Qwen's windows, and the converter makes every LFM3's RoPE proportional.
# Of Qwen4 it knows only `qwen4_exp`.
LEFT_OUT = ("qwen3_windowed", "lfm3_plain", "qwen4", "qwen4_moe")
CASES = [name for name in cases.CASES if name not in LEFT_OUT]
NORMAL, CONTROL = 1, 3
# Gemma 4's vocabulary is of raw text, and has its own words around an image.
IN_GEMMA4 = {"Ġ": "▁", "Ċ": "\n", "<|image_pad|>": "<|image|>"}
IN_GEMMA4 |= {"<|vision_start|>": "<|image>", "<|vision_end|>": "<image|>"}


def as_gguf_can_say(case: cases.Case) -> cases.Case:
    """Gives the settings that the converter drops the values of the published models."""
    text = case.config.get("text_config", case.config)
    match text["model_type"]:
        case "mistral" | "mixtral":
            text["sliding_window"] = None
        case "qwen3_moe":
            text |= {"norm_topk_prob": True, "mlp_only_layers": []}
        case "gemma2":
            text |= {"query_pre_attn_scalar": text["head_dim"], "rope_theta": 10000.0}
        case "lfm2_moe":
            text["routed_scaling_factor"] = 1.0
        case "laguna":
            text["moe_router_logit_softcapping"] = 0.0
        case "lfm2":
            text["conv_bias"] = False
        case "nemotron_h" | "granitemoehybrid":
            text.pop("time_step_limit", None)
            text |= {"position_embedding_type": "nope", "norm_eps": 1e-4}
            case.layout = "published"
        case "qwen4_exp_text":
            text["ple_layer_ids"] = [3]
            text["layer_types"] = ["linear_attention", "full_attention", "linear_attention"]
        case "gemma3_text":
            text |= {"query_pre_attn_scalar": text["head_dim"], "num_hidden_layers": 6}
            text["sliding_window_pattern"] = 6
    return case


def settle_tower(folder: Path) -> None:
    """The same for a tower and its processor."""
    config = checkpoints.read_config(folder)
    if config["model_type"] == "idefics3":
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
        checkpoints.write_config(folder, config)
    if config["model_type"] == "gemma4":
        config["vision_config"]["rope_parameters"]["rope_theta"] = 100.0
        checkpoints.write_config(folder, config)
        file = folder / "processor_config.json"
        fields = json.loads(file.read_text())
        fields["image_processor"] |= {"max_soft_tokens": 280}
        fields["image_processor"] |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    else:
        file = folder / "preprocessor_config.json"
        fields = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} | json.loads(file.read_text())
        if config["model_type"].startswith("qwen"):
            fields["size"] = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}
    file.write_text(json.dumps(fields))


def add_draft_layer(folder: Path) -> None:
    """The converter insists on the multi-token prediction layer that Qwen's hybrids publish."""
    config, tensors = checkpoints.read_config(folder), load_file(folder / "model.safetensors")
    text = config.get("text_config", config)
    if "linear_num_key_heads" not in text or "hc_count" in text or "mtp.fc.weight" in tensors:
        return
    width = text["hidden_size"]
    for name, tensor in list(tensors.items()):
        if ".layers.1." in name:
            tensors["mtp.layers.0." + name.split(".layers.1.")[1]] = tensor.clone()
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = torch.zeros(width)
    tensors["mtp.fc.weight"] = torch.zeros(width, 2 * width)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_vocabulary(model: Any) -> None:
    writer = model.gguf_writer
    is_gemma4 = writer.arch == "gemma4"

    def spelled(text: str) -> str:
        for old, new in IN_GEMMA4.items() if is_gemma4 else ():
            text = text.replace(old, new)
        return text

    tokenizer = json.loads((model.dir_model / "tokenizer.json").read_text())
    words = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    added = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gemma4" if is_gemma4 else "gpt2")
    writer.add_tokenizer_pre("gemma4" if is_gemma4 else "qwen2")
    writer.add_token_list([spelled(word) for word in words])
    writer.add_token_types([CONTROL if word in added else NORMAL for word in words])
    merges = [spelled(" ".join(pair)) for pair in tokenizer["model"]["merges"]]
    writer.add_token_merges(merges or ["no merges"])
    writer.add_eos_token_id(2)
    if (template := model.dir_model / "chat_template.json").exists():
        writer.add_chat_template(spelled(json.loads(template.read_text())["chat_template"]))


def convert(folder: Path, file: Path, *flags: str) -> Path:
    """The weights become f32, unless the flags say otherwise."""

    def with_our_vocabulary(*args: Any, **options: Any) -> type:
        own = conversion.get_model_class(*args, **options)
        return type(
            own.__name__, (own,), {"set_vocab": write_vocabulary, "model_arch": own.model_arch}
        )

    add_draft_layer(folder)
    arguments = ["convert", str(folder), "--outfile", str(file), "--outtype", "f32", *flags]
    if checkpoints.read_config(folder)["model_type"] == "qwen4_exp":
        arguments.append("--no-mtp")
    with (
        patch.object(convert_hf_to_gguf, "get_model_class", with_our_vocabulary),
        # Mistral 3's class hands all of its work to a subclass of this one.
        patch("conversion.llama.LlamaModel.set_vocab", write_vocabulary),
        patch.object(sys, "argv", arguments),
    ):
        convert_hf_to_gguf.main()
    return file
