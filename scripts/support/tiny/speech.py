"""Tiny speech models, and what transformers makes of a waveform with them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from . import weights
from .cases import Config
from .weights import Recipe

CASES = ("whisper", "qwen3_asr", "qwen3_asr_thinker")
RATE, TEXT_TOKENS = 16000, 256
WHISPER_CONTROLS = ["endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe"]
WHISPER_CONTROLS += ["startoflm", "startofprev", "nospeech", "notimestamps"]
QWEN_CONTROLS = ["endoftext", "im_start", "im_end", "audio_start", "audio_end", "audio_pad"]
# What the `qwen-asr` package calls the parts of the model.
THINKER_NAMES = {
    "model.audio_tower": "thinker.audio_tower",
    "model.language_model": "thinker.model",
    "model.multi_modal_projector.linear_": "thinker.audio_tower.proj",
}


class Heard(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    # The least lead of a chosen token. With a small one, rounding may choose another.
    margin: float


def waveform(samples: int) -> np.ndarray:
    """Bursts of a sawtooth whose pitch changes, over noise. The Rust tests make the same one."""
    index = np.arange(samples)
    period = 20 + index // 3000 * 7 % 90
    saw = (index % period).astype(np.float32) / period.astype(np.float32) - np.float32(0.5)
    return saw * (index // 3000 % 3 == 0) + weights.uniform("waveform", samples, 0, 0.02)


def tokenizer(controls: list[str]) -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    result = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    result.decoder = decoders.ByteLevel()
    result.add_special_tokens([f"<|{name}|>" for name in controls])
    return result


class Tiny:
    """`files` and `recipes` are the checkpoint, and `model` is the same in transformers."""

    def __init__(self, case: str, salt: str = "") -> None:
        self.is_whisper, self.salt = case == "whisper", salt
        self.tokenizer = tokenizer(WHISPER_CONTROLS if self.is_whisper else QWEN_CONTROLS)
        self.files: dict[str, Config] = {}
        self.model: Any = self.whisper() if self.is_whisper else self.qwen()
        self.files["tokenizer.json"] = json.loads(self.tokenizer.to_str())
        self.recipes: dict[str, Recipe] = {}
        renames = THINKER_NAMES if case.endswith("thinker") else {}
        for name, parameter in self.model.eval().named_parameters():
            for old, new in renames.items():
                name = name.replace(old, new)
            recipe = weights.recipe_for(name, "BF16", list(parameter.shape), {"model_type": case})
            if name.endswith("decoder.layer_norm.weight"):
                recipe = recipe._replace(mean=0.0, deviation=2.0)
            self.recipes[name] = recipe
            parameter.data = weights.tensor(salt + name, recipe).float()
        if renames:
            config = self.files["config.json"]
            scaling = {
                "rope_type": "default",
                "mrope_interleaved": True,
                "mrope_section": [6, 5, 5],
            }
            config["text_config"] |= {"rope_scaling": scaling, "tie_word_embeddings": True}
            self.files["config.json"] = {"model_type": "qwen3_asr", "thinker_config": config}

    def id(self, control: str) -> int:
        return int(self.tokenizer.get_vocab()[f"<|{control}|>"])

    def whisper(self) -> Any:
        config: Config = {"model_type": "whisper", "d_model": 64, "num_mel_bins": 128}
        config |= {"vocab_size": self.id("notimestamps") + 1502, "max_target_positions": 448}
        config |= {"max_source_positions": 1500, "encoder_layers": 1, "decoder_layers": 2}
        for side in ("encoder", "decoder"):
            config |= {f"{side}_attention_heads": 2, f"{side}_ffn_dim": 128}
        ends = {f"{kind}_token_id": self.id("endoftext") for kind in ("pad", "bos", "eos")}
        ends["decoder_start_token_id"] = self.id("startoftranscript")
        generation = {"suppress_tokens": [3, 4], "begin_suppress_tokens": [self.id("endoftext")]}
        self.files = {"config.json": config | ends, "generation_config.json": generation}
        model = transformers.WhisperForConditionalGeneration
        return model(transformers.WhisperConfig(**self.files["config.json"]))

    def qwen(self) -> Any:
        self.tokenizer.add_tokens(["<asr_text>"])
        audio = {"d_model": 64, "encoder_layers": 2, "encoder_attention_heads": 2, "output_dim": 64}
        audio |= {"encoder_ffn_dim": 96, "downsample_hidden_size": 8, "n_window_infer": 200}
        text = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
        text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 1000000}
        text["vocab_size"] = self.tokenizer.get_vocab_size()
        config: Config = {"model_type": "qwen3_asr", "audio_config": audio, "text_config": text}
        config |= {"audio_token_id": self.id("audio_pad"), "eos_token_id": self.id("im_end")}
        self.files = {"config.json": json.loads(json.dumps(config))}
        return transformers.Qwen3ASRForConditionalGeneration(transformers.Qwen3ASRConfig(**config))

    def write(self, folder: Path) -> None:
        for name, fields in self.files.items():
            (folder / name).write_text(json.dumps(fields))
        weights.write(folder, self.recipes, self.salt)

    @torch.no_grad()
    def hear(self, samples: np.ndarray, count: int) -> Heard:
        """Greedy, with the prompt `Hi`. Whisper detects the language; Qwen3-ASR is told German."""
        tokens, inputs, key = (self.for_whisper if self.is_whisper else self.for_qwen)(samples)
        chosen, logprobs, margin = [], [], float("inf")
        for step in range(count):
            logits = self.model(**inputs, **{key: torch.tensor([tokens])}).logits[0, -1]
            scores = logits.log_softmax(-1)
            if self.is_whisper:
                scores[self.files["generation_config.json"]["suppress_tokens"]] = -torch.inf
                scores[TEXT_TOKENS + (step > 0) :] = -torch.inf
            (best, second), (token, _) = (part.tolist() for part in scores.topk(2))
            margin = min(margin, best - second)
            if token in (self.id("endoftext"), self.tokenizer.token_to_id("<|im_end|>")):
                break
            tokens.append(token)
            chosen.append(token)
            logprobs.append(round(best, 5))
        return Heard(chosen, logprobs, round(margin, 3))

    def for_whisper(self, samples: np.ndarray) -> tuple[list[int], Config, str]:
        extractor = transformers.WhisperFeatureExtractor(feature_size=128)
        features = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        inputs = {"encoder_outputs": self.model.model.encoder(features)}
        tokens = self.tokenizer.encode("<|startofprev|> Hi<|startoftranscript|>").ids
        logits = self.model(**inputs, decoder_input_ids=torch.tensor([tokens])).logits[0, -1]
        language = max(map(self.id, ("en", "de", "fr")), key=lambda token: logits[token])
        tokens += [language, self.id("transcribe"), self.id("notimestamps")]
        return tokens, inputs, "decoder_input_ids"

    def for_qwen(self, samples: np.ndarray) -> tuple[list[int], Config, str]:
        found = transformers.Qwen3ASRFeatureExtractor()(
            samples, sampling_rate=RATE, padding="longest", return_attention_mask=True
        )
        inputs = {"input_features": found["input_features"]}
        inputs["input_features_mask"] = found["attention_mask"]
        rows = len(self.model.get_audio_features(**inputs).pooler_output)
        chat = "<|im_start|>system\nHi<|im_end|>\n<|im_start|>user\n<|audio_start|>"
        chat += "<|audio_pad|>" * rows + "<|audio_end|><|im_end|>\n<|im_start|>assistant\n"
        return self.tokenizer.encode(chat + "language German<asr_text>").ids, inputs, "input_ids"
