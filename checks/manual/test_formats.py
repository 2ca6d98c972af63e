"""Real weights in each of MLX's nine formats, as mlx-lm writes them and as Kiln does."""

import subprocess
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from tokenizers import Tokenizer

from parity import DEVICES, assert_close
from support.harness import KILN, SMOL, serving
from support.tiny.references import by_mlx

TEXT = (
    "A kiln is an insulated oven that gets hot enough to turn clay into pottery. "
    "The first ones were pits in the ground, filled with wood and covered with earth."
)
# The mode, the bits and the group size. SmolLM2's width is no multiple of 128.
FORMATS = [("affine", bits, 32 if bits in (2, 5) else 64) for bits in (2, 3, 4, 5, 6, 8)]
FORMATS += [("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]


def kiln(*arguments):
    return subprocess.run([KILN, *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


@pytest.fixture(scope="module")
def original():
    return Path(kiln("pull", SMOL).decode().strip())


@pytest.fixture(scope="module", params=FORMATS, ids=lambda format: "-".join(map(str, format)))
def settings(request):
    return dict(zip(("mode", "bits", "group_size"), request.param, strict=True))


@pytest.fixture(scope="module")
def mlx_copy(original, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlx") / "copy"
    options = {f"q_{key}": value for key, value in settings.items()}
    mlx_lm.convert(str(original), str(folder), quantize=True, **options)
    return folder


@pytest.fixture(scope="module")
def kiln_copy(original, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kiln") / "copy"
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    kiln("quantize", original, folder, *flags)
    return folder


def assert_agreement(folder, devices):
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    expected = by_mlx(folder, tokens)
    for device in devices:
        with serving(folder, "--max-model-len", "256", device=device) as server:
            reply = server.post(
                "/v1/completions", prompt=tokens, echo=True, logprobs=1, max_tokens=1
            )
        found = reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(tokens)]
        assert_close("prefill", found, expected, device)


def test_a_copy_by_mlx_lm_matches_mlx_lm(mlx_copy):
    assert_agreement(mlx_copy, DEVICES)


def test_mlx_lm_agrees_on_a_copy_by_kiln(kiln_copy):
    assert_agreement(kiln_copy, ["reference"])


def test_kiln_rounds_as_closely_as_mlx_lm(original, settings, mlx_copy, kiln_copy):
    module = "model.layers.10.mlp.down_proj"
    exact = mx.load(str(original / "model.safetensors"))[f"{module}.weight"].astype(mx.float32)

    def error(folder):
        tensors = mx.load(str(folder / "model.safetensors"))
        planes = (tensors.get(f"{module}.{plane}") for plane in ("weight", "scales", "biases"))
        return (
            mx.linalg.norm(mx.dequantize(*planes, **settings) - exact) / mx.linalg.norm(exact)
        ).item()

    print(f"relative error: {error(kiln_copy):.5f}, and by mlx-lm {error(mlx_copy):.5f}")
    assert error(kiln_copy) <= 1.01 * error(mlx_copy)
