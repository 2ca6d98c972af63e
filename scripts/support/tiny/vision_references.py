"""Greedy replies to chats with images, in float32, by the defining libraries."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image, ImageOps

from .checkpoints import read_config

# A role, and then parts: text, or the bytes of an image file.
Message = tuple[str, list[str | bytes]]
# The likeliest tokens and their log-probabilities, best first.
Choices = list[tuple[int, float]]
TOP = 4

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Reply(NamedTuple):
    prompt: list[int]
    steps: list[Choices]


def opened(file: bytes) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file)))


def processor_of(folder: Path) -> Any:
    """Not by `AutoProcessor`, which mlx-vlm points at its own classes."""
    model_type = read_config(folder)["model_type"]
    name = {"gemma4": "Gemma4", "idefics3": "Idefics3"}.get(model_type, "Qwen3VL")
    return getattr(transformers, f"{name}Processor").from_pretrained(folder)


def processed(processor: Any, messages: list[Message]) -> dict[str, torch.Tensor]:
    def block(part: str | bytes) -> dict[str, str]:
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}

    chat = [{"role": role, "content": list(map(block, parts))} for role, parts in messages]
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    images = [opened(part) for _, parts in messages for part in parts if isinstance(part, bytes)]
    return dict(processor(text=[text], images=[images] if images else None, return_tensors="pt"))


def likeliest(logits: torch.Tensor) -> Choices:
    logprobs, tokens = logits.log_softmax(-1).topk(TOP)
    return [(t, round(p, 5)) for t, p in zip(tokens.tolist(), logprobs.tolist(), strict=True)]


class Transformers:
    def __init__(self, folder: Path) -> None:
        self.processor = processor_of(folder)
        architecture = getattr(transformers, read_config(folder)["architectures"][0])
        self.model, faults = architecture.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
        )
        if any(faults.values()):
            raise ValueError(f"transformers does not load {folder} cleanly: {faults}")

    def reply(self, messages: list[Message], tokens: int) -> Reply:
        inputs = processed(self.processor, messages)
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = self.model.generate(**inputs, max_new_tokens=tokens, **options)
        return Reply(inputs["input_ids"][0].tolist(), [likeliest(row[0]) for row in output.logits])


class MlxVlm:
    """Runs a converted copy on what the original's processor gives."""

    def __init__(self, folder: Path, original: Path) -> None:
        import mlx.core as mx
        from mlx_vlm.utils import load_model

        mx.disable_compile()
        self.model = load_model(folder)
        self.model.set_dtype(mx.float32)
        self.processor = processor_of(original)

    def reply(self, messages: list[Message], tokens: int) -> Reply:
        import mlx.core as mx
        from mlx_vlm.generate import generate_step

        inputs = processed(self.processor, messages)
        arrays = {name: mx.array(tensor.numpy()) for name, tensor in inputs.items()}
        ids, mask = arrays.pop("input_ids"), arrays.pop("attention_mask")
        pixels = arrays.pop("pixel_values", None)
        steps = generate_step(
            ids, self.model, pixels, mask, max_tokens=tokens, temperature=0, **arrays
        )
        rows = [torch.tensor(logprobs.tolist()) for _, logprobs in steps]
        return Reply(inputs["input_ids"][0].tolist(), list(map(likeliest, rows)))
