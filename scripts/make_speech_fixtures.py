#!/usr/bin/env python3
"""Records tiny speech models, and what transformers hears with them, for crates/kiln.

As in make_fixtures.py, no weights are recorded.
"""

import json
from pathlib import Path

import transformers

from make_fixtures import fold
from support.tiny import speech

FIXTURES = Path(__file__).parent.parent / "crates/kiln/fixtures/speech"
# Shorter than Qwen3-ASR's least input; and several of its blocks, with a part of a chunk last.
LENGTHS = (5000, 85_371)
TOKENS = 8
# Far above what f16 moves a logit by.
LEAST_MARGIN = 0.03


def first_clear_answer(tiny: speech.Tiny, least: int) -> dict[str, object]:
    for samples in range(least, least * 3 // 2, least // 50):
        heard = tiny.hear(speech.waveform(samples), TOKENS)
        if heard.margin >= LEAST_MARGIN and len(heard.tokens) == TOKENS:
            return {"samples": samples, "tokens": heard.tokens, "logprobs": heard.logprobs}
    raise ValueError("every answer has a near tie, or ends early")


def main() -> None:
    FIXTURES.mkdir(parents=True, exist_ok=True)
    for case in speech.CASES:
        tiny = speech.Tiny(case)
        fields = {
            "computed_by": f"transformers {transformers.__version__}",
            "answers": [first_clear_answer(tiny, length) for length in LENGTHS],
            "files": tiny.files,
            "tensors": fold(tiny.recipes),
        }
        body = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in fields.items())
        (FIXTURES / f"{case}.json").write_text(f"{{\n{body}\n}}\n")


if __name__ == "__main__":
    main()
