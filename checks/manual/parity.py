"""Compares a served model's log-probabilities with a reference's.

`KILN_DEVICES` lists the devices to check, and `KILN_SEEDS` the seeds of the tiny checkpoints.
"""

import os
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import fmean

from near_ties import F32_TIE, NEAR, Tie, watching
from support.harness import serving
from support.tiny.cases import VOCABULARY

# The mean error in nats: of f32, of f16 operands, and of int8 activations.
TOLERANCES = {"reference": 0.001, "gpu": 0.05, "cpu": 0.1}
# A single token may be off by so many times as much.
WORST_FACTOR = 5
DEVICES = os.environ.get("KILN_DEVICES", "reference,cpu,gpu").split(",")
SEEDS = [int(seed) for seed in os.environ.get("KILN_SEEDS", "1,2").split(",")]
PROMPT_TOKENS, NEW_TOKENS = 150, 24

Reference = Callable[[Path, list[int]], list[float]]


def assert_close(part: str, found: list[float], expected: list[float], device: str) -> None:
    errors = [abs(left - right) for left, right in zip(found, expected, strict=True)]
    report = f"{part} on {device}: mean error {fmean(errors):.5f}, worst {max(errors):.5f}"
    print(report)
    assert fmean(errors) <= TOLERANCES[device], report
    assert max(errors) <= WORST_FACTOR * TOLERANCES[device], report


def routed_alike(score: Callable[[], list[float]], found: list[float], device: str) -> list[float]:
    """The reference's scores, with a near tie swapped wherever that explains a token's miss."""
    swapped: list[Tie] = []
    widest = F32_TIE if device == "reference" else NEAR

    def run(extra: list[Tie]) -> tuple[list[float], list[Tie]]:
        with watching(len(found) + 1, swapped + extra) as ties:
            return score(), ties

    def misses(scores: list[float], row: int) -> bool:
        return abs(scores[row] - found[row]) > WORST_FACTOR * TOLERANCES[device]

    expected, ties = run([])
    for row in range(len(found)):
        for tie in [tie for tie in ties if tie.row == row and tie.gap < widest]:
            if misses(expected, row) and not misses((other := run([tie]))[0], row):
                before, after = (abs(scores[row] - found[row]) for scores in (expected, other[0]))
                print(f"swapping {tie} takes its error from {before:.3f} to {after:.3f}")
                swapped.append(tie)
                expected, ties = other
    return expected


def check_tiny(folder: Path, reference: Reference, device: str) -> None:
    """The server scores a prompt and samples on from it; then the reference scores those tokens."""
    prompt = Random(folder.name).choices(range(3, VOCABULARY), k=PROMPT_TOKENS)
    request = {"prompt": prompt, "max_tokens": NEW_TOKENS, "ignore_eos": True, "seed": 1}
    with serving(folder, device=device) as server:
        reply = server.post("/v1/completions", echo=True, logprobs=1, temperature=1, **request)
    logprobs = reply["choices"][0]["logprobs"]
    tokens = [int(text.removeprefix("t")) for text in logprobs["tokens"]]
    assert tokens[:PROMPT_TOKENS] == prompt
    assert len(tokens) == PROMPT_TOKENS + NEW_TOKENS
    found = logprobs["token_logprobs"][1:]
    expected = routed_alike(lambda: reference(folder, tokens), found, device)
    assert_close("prefill", found[:-NEW_TOKENS], expected[:-NEW_TOKENS], device)
    assert_close("decoding", found[-NEW_TOKENS:], expected[-NEW_TOKENS:], device)
