#!/usr/bin/env python3
"""Records transformers' greedy answers about the pictures that checks/test_vision.py draws.

scripts/record_smolvlm.py
"""

import json
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import snapshot_download

from support.images import ANSWER_TOKENS, ANSWERS, SMOLVLM, questions
from support.tiny.vision_references import Transformers


def main() -> None:
    folder = snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    reference = Transformers(Path(folder))
    answers = {}
    for name, (file, question) in questions().items():
        prompt, steps = reference.reply([("user", [file, question])], ANSWER_TOKENS)
        tokens = [choices[0][0] for choices in steps]
        answers[name] = {
            "prompt_tokens": len(prompt),
            "text": reference.processor.decode(tokens, skip_special_tokens=True),
            "logprobs": [choices[0][1] for choices in steps],
        }
    recorded = {"computed_by": f"transformers {version('transformers')}", "answers": answers}
    ANSWERS.write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
