"""Tiny checkpoints with a vision tower, a processor, a tokenizer and a chat template."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from . import cases, checkpoints, weights
from .cases import VOCABULARY, Case, Config
from .weights import Recipe

# Every family's processor finds its tokens among these.
CONTROL_TOKENS = ["<pad>", "<|im_start|>", "<|im_end|>"]
CONTROL_TOKENS += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
CONTROL_TOKENS += ["<|audio|>", "<|video|>", "<image>", "<fake_token_around_image>"]
CONTROL_TOKENS += ["<global-img>", "<end_of_utterance>"]
CONTROL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
NAMED_TOKENS = {"boi_token": "<|vision_start|>", "eoi_token": "<|vision_end|>"}
NAMED_TOKENS |= dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<|audio|>")

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class VisionCase:
    model: Case
    processor: Config
    placeholder: str = "<|image_pad|>"
    # What the template writes for an image, if not the placeholder alone.
    marked: str = ""
    # What the processor takes beside its image processor.
    wrapper: Config | None = None


def tower_sizes(r: Random, heads_key: str = "num_attention_heads") -> Config:
    """Real towers have heads of 64 and of 72."""
    width = r.choice([64, 72])
    return {"hidden_size": width, "intermediate_size": r.choice([80, 128]), heads_key: 2}


def qwen(r: Random, patch: int, architecture: str, text: Config, **tower: Any) -> VisionCase:
    model_type = text["model_type"].removesuffix("_text")
    vision = {"model_type": model_type, "depth": 3, "patch_size": patch, "in_channels": 3}
    vision |= {"spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 36}
    vision |= tower_sizes(r, "num_heads") | {"out_hidden_size": text["hidden_size"]} | tower
    ids = {"vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5}
    config = cases.wrapper(model_type, text, vision, video_token_id=6, **ids)
    token = (2 * patch) ** 2
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": patch}
    processor |= {"processor_class": "Qwen3VLProcessor", "merge_size": 2, "temporal_patch_size": 2}
    processor |= {"size": {"shortest_edge": 24 * token, "longest_edge": 60 * token}}
    processor |= {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.3, 0.5, 0.4]}
    marked = "<|vision_start|><|image_pad|><|vision_end|>"
    return VisionCase(
        Case(f"{architecture}ForConditionalGeneration", config), processor, marked=marked
    )


def qwen3_vl_decoder(r: Random, model_type: str, **fields: Any) -> Config:
    text = cases.decoder(r, model_type, head_dim=32, num_hidden_layers=3, **fields)
    rope = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    return text | {"rope_scaling": rope}


def qwen3_vl(r: Random, patch: int) -> VisionCase:
    text = qwen3_vl_decoder(r, "qwen3_vl_text")
    return qwen(r, patch, "Qwen3VL", text, deepstack_visual_indexes=[0, 1])


def qwen3_vl_moe(r: Random, patch: int) -> VisionCase:
    experts = cases.qwen_experts(r) | {"decoder_sparse_step": 1, "mlp_only_layers": []}
    text = qwen3_vl_decoder(r, "qwen3_vl_moe_text", hidden_size=192, **experts)
    text |= {"norm_topk_prob": True, "tie_word_embeddings": False}
    return qwen(r, patch, "Qwen3VLMoe", text, deepstack_visual_indexes=[1])


def qwen3_5(r: Random, patch: int) -> VisionCase:
    text = cases.qwen3_5_decoder(r, "qwen3_5_text")
    return qwen(r, patch, "Qwen3_5", text, deepstack_visual_indexes=[])


def gemma4_case(r: Random, patch: int, case: Case, **tower: Any) -> VisionCase:
    vision = {"model_type": "gemma4_vision", "num_hidden_layers": 2, "patch_size": patch}
    vision |= {"num_key_value_heads": 2, "head_dim": r.choice([32, 72]), "pooling_kernel_size": 3}
    vision |= {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    case.config["vision_config"] = (
        vision | tower_sizes(r) | {"position_embedding_size": 256} | tower
    )
    case.config |= {"boi_token_id": 3, "eoi_token_id": 4, "image_token_id": 5}
    case.config |= {"audio_token_id": 7, "video_token_id": 8}
    processor = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": patch}
    processor |= {"processor_class": "Gemma4Processor", "max_soft_tokens": 70}
    return VisionCase(case, processor)


def gemma4(r: Random, patch: int) -> VisionCase:
    """As the small models: an embedding for each layer, bounded linears, and images in order."""
    return gemma4_case(r, patch, cases.gemma4(r), use_clipped_linears=True)


def gemma4_moe(r: Random, patch: int) -> VisionCase:
    """As the large models: standardized, and two-way."""
    case = cases.gemma4_moe(r)
    case.config["text_config"]["use_bidirectional_attention"] = "vision"
    return gemma4_case(r, patch, case, standardize=True)


def smolvlm(r: Random, patch: int) -> VisionCase:
    tile = 8 * patch
    vision = {"model_type": "idefics3_vision", "num_hidden_layers": 2, "patch_size": patch}
    vision |= tower_sizes(r) | {"image_size": tile}
    text = cases.decoder(r, "llama", "head_dim", hidden_size=128, tie_word_embeddings=False)
    config = cases.wrapper("idefics3", text, vision, scale_factor=2, image_token_id=9)
    processor = {"image_processor_type": "Idefics3ImageProcessor", "resample": 1}
    processor |= {"processor_class": "Idefics3Processor", "size": {"longest_edge": 3 * tile}}
    processor |= {"max_image_size": {"longest_edge": tile}}
    case = Case("Idefics3ForConditionalGeneration", config)
    return VisionCase(case, processor, "<image>", wrapper={"image_seq_len": 16})


CASES: dict[str, Callable[[Random, int], VisionCase]] = {
    make.__name__: make for make in (gemma4, gemma4_moe, qwen3_5, qwen3_vl, qwen3_vl_moe, smolvlm)
}


def tokenizer() -> Tokenizer:
    """A token for each character, and one for two line breaks, which SmolVLM's processor writes."""
    line_break, space = "Ċ", "Ġ"  # as byte-level vocabularies spell them
    words = [*CONTROL_TOKENS, line_break, 2 * line_break, space, *map(chr, range(33, 127))]
    words += [f"t{token}" for token in range(len(words), VOCABULARY)]
    vocabulary = {word: token for token, word in enumerate(words)}
    result = Tokenizer(models.BPE(vocabulary, [(line_break, line_break)]))
    result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    result.add_special_tokens(CONTROL_TOKENS)
    result.decoder = decoders.ByteLevel()
    return result


def companions(case: VisionCase) -> dict[str, Config]:
    """The files beside the config, the weights and tokenizer.json."""
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    settings |= {"eos_token": "<|im_end|>"}
    named = {"extra_special_tokens": NAMED_TOKENS | {"image_token": case.placeholder}}
    template = {"chat_template": TEMPLATE.replace("IMAGE", case.marked or case.placeholder)}
    files: dict[str, Config] = {"tokenizer_config.json": settings | named | template}
    files["chat_template.json"] = template
    if case.model.config["model_type"] == "gemma4":
        others = {"feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"}}
        others |= {"video_processor": {"video_processor_type": "Gemma4VideoProcessor"}}
        return files | {"processor_config.json": {"image_processor": case.processor} | others}
    files["preprocessor_config.json"] = case.processor
    return files | ({"processor_config.json": case.wrapper} if case.wrapper else {})


def adjusted(name: str, recipe: Recipe) -> Recipe:
    """So that each part of a tower has an effect that a test would miss."""
    if not any(part in name for part in ("vision", "visual")) or recipe.dtype != "BF16":
        return recipe
    spreads = {"_min": (-1.5, 0.2), "_max": (1.5, 0.2), "std_bias": (0.0, 4.0)}
    spreads |= dict.fromkeys(["norm.weight", "norm1.weight", "norm2.weight"], (1.0, 0.2))
    spreads |= dict.fromkeys(["q_norm.weight", "k_norm.weight"], (0.5, 0.1))
    tables = ["pos_embed.weight", "position_embedding_table", "position_embedding.weight"]
    spreads |= dict.fromkeys(tables, (0.0, 0.5))
    matching = [spread for end, spread in spreads.items() if name.endswith(end)]
    return Recipe(recipe.dtype, recipe.shape, *matching[-1]) if matching else recipe


def redraw(folder: Path, salt: str = "") -> dict[str, Recipe]:
    """Replaces a checkpoint's weights by seeded ones."""
    recipes = {name: adjusted(name, plain) for name, plain in weights.read_recipes(folder).items()}
    weights.write(folder, recipes, salt)
    return recipes


def turn_experts(folder: Path) -> None:
    """Qwen3-VL-MoE is published with its experts' inputs first, and mlx-vlm reads only that."""
    recipes = weights.read_recipes(folder)
    for name, recipe in recipes.items():
        if ".experts." in name:
            count, outputs, inputs = recipe.shape
            recipes[name] = recipe._replace(shape=[count, inputs, outputs])
    weights.write(folder, recipes)


def write(name: str, folder: Path, seed: int, patch: int) -> VisionCase:
    case = CASES[name](Random(f"{name} {seed}"), patch)
    checkpoints.write(case.model, folder)
    if case.model.config["model_type"] == "qwen3_vl_moe":
        turn_experts(folder)
    redraw(folder, str(seed or ""))
    tokenizer().save(str(folder / "tokenizer.json"))
    for file, fields in companions(case).items():
        (folder / file).write_text(json.dumps(fields))
    return case
