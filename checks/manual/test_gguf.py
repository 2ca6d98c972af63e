"""GGUF files from llama.cpp's own converter, and its vocabulary tests.

KILN_LLAMA_CPP is llama.cpp's source.
"""

import json
import subprocess
from pathlib import Path

import pytest

from parity import DEVICES, SEEDS, check_tiny
from support.harness import KILN, serving
from support.images import chat_message
from support.tiny import cases, checkpoints, gguf_files, references, vision
from support.tiny.pictures import noisy_picture, saved

INSPECT = Path(KILN).parent / "examples/inspect"
VOCABULARIES = ["deepseek-llm", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2"]
VOCABULARIES += ["qwen35", "refact", "starcoder"]
SEPARATOR = "\n__ggml_vocab_test__\n"
# The converter fuses the experts of only these.
FUSES_EXPERTS = ("qwen3_next", "qwen3_5_moe", "gemma4")


def converted(name, seed, folder, flags):
    case = gguf_files.as_gguf_can_say(cases.draw(name, seed))
    checkpoints.write(case, folder / name, salt=str(seed))
    if "--fuse-qkv" in flags and name.startswith(FUSES_EXPERTS):
        flags = [*flags, "--fuse-gate-up-exps"]
    return gguf_files.convert(folder / name, folder / "model.gguf", *flags)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("seed", "flags"), zip(SEEDS, [[], ["--fuse-qkv"]], strict=False))
@pytest.mark.parametrize("name", gguf_files.CASES)
def test_matches_transformers_on_the_source(name, seed, flags, device, tmp_path):
    file = converted(name, seed, tmp_path, flags)
    check_tiny(file, lambda _, tokens: references.by_transformers(tmp_path / name, tokens), device)


def test_a_split_file_matches_too(tmp_path):
    converted("llama", SEEDS[0], tmp_path, ["--split-max-tensors", "8"])
    first = min(tmp_path.glob("model-*.gguf"))
    check_tiny(
        first, lambda _, ids: references.by_transformers(tmp_path / "llama", ids), "reference"
    )


@pytest.mark.parametrize("name", vision.CASES)
def test_a_tower_sees_as_in_safetensors(name, tmp_path):
    folder = tmp_path / name
    vision.write(name, folder, SEEDS[0], patch=16)
    gguf_files.settle_tower(folder)
    file = gguf_files.convert(folder, tmp_path / "model.gguf")
    gguf_files.convert(folder, tmp_path / "mmproj.gguf", "--mmproj")
    chat = [chat_message("user", ["What is", saved(noisy_picture(333, 290, 1)), "about?"])]
    options = {"temperature": 0, "max_tokens": 4, "logprobs": True, "top_logprobs": 5}
    scores = []
    for model in (folder, file):
        with serving(model, device="reference") as server:
            answer = server.post("/v1/chat/completions", messages=chat, **options)
        steps = answer["choices"][0]["logprobs"]["content"]
        logprobs = [entry["logprob"] for step in steps for entry in step["top_logprobs"]]
        scores.append([answer["usage"]["prompt_tokens"], *logprobs])
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_tokens_are_those_of_llama_cpp(name):
    file = gguf_files.SOURCE / f"models/ggml-vocab-{name}.gguf"
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{file}.out").read_text().split("\n")[:-1]
    request = json.dumps({"gguf": str(file), "texts": texts}) + "\n"
    run = subprocess.run([INSPECT], input=request, capture_output=True, text=True, check=True)
    expected = [[int(token) for token in line.split()] for line in lines]
    assert len(texts) > 40
    assert json.loads(run.stdout) == {"bare": expected}
