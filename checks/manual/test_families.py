"""Every family, in both layouts, on fresh tiny checkpoints against transformers and mlx-lm."""

import subprocess

import pytest

from parity import DEVICES, SEEDS, check_tiny
from support.harness import KILN
from support.tiny import cases, checkpoints, references

# mlx-lm loads gpt-oss only with its experts in mxfp4, and lacks LFM3 and Qwen4.
WITH_MLX_COPY = [n for n in cases.CASES if n != "gpt_oss" and not n.startswith(("lfm3", "qwen4"))]


def write(name, seed, folder, for_mlx=False):
    case = cases.draw(name, seed)
    if for_mlx:
        case.config |= case.for_mlx
    checkpoints.write(case, folder, salt=str(seed))
    return folder


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", cases.CASES)
def test_matches_transformers(name, seed, device, tmp_path):
    check_tiny(write(name, seed, tmp_path / name), references.by_transformers, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", [n for n in WITH_MLX_COPY if cases.draw(n, 0).layout != "resaved"])
def test_a_copy_by_mlx_lm_matches_mlx_lm(name, seed, device, tmp_path):
    checkpoints.convert(write(name, seed, tmp_path / "source", for_mlx=True), tmp_path / name)
    check_tiny(tmp_path / name, references.by_mlx, device)


@pytest.mark.parametrize("name", WITH_MLX_COPY)
def test_mlx_lm_agrees_on_a_copy_by_kiln(name, tmp_path):
    source = write(name, SEEDS[0], tmp_path / "source", for_mlx=True)
    subprocess.run([KILN, "quantize", source, tmp_path / name], check=True)
    check_tiny(tmp_path / name, references.by_mlx, "reference")
