#!/usr/bin/env python3
"""Records what transformers makes of the real clips, for checks that run without torch.

KILN_AUDIO=FOLDER scripts/record_whisper.py
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from support.recordings import BASE, CLIPS, RATE, TINY, WAVS, clip, samples_of

ANSWERS = Path(__file__).parent.parent / "checks/whisper_answers.json"
PROMPT = "MISTER JOHN DASHWOOD, OF NORLAND PARK, HAD A SISTER."


class Whisper:
    """Greedy, as Kiln is."""

    def __init__(self, name: str) -> None:
        self.pipeline: Any = transformers.pipeline("automatic-speech-recognition", name)

    def hear(self, samples: np.ndarray, timestamps: bool | str = False, **options: Any) -> Any:
        if prompt := options.pop("prompt", None):
            options["prompt_ids"] = self.pipeline.tokenizer.get_prompt_ids(prompt, "pt")
        options |= {"num_beams": 1, "temperature": 0.0}
        return self.pipeline(samples, return_timestamps=timestamps, generate_kwargs=options)

    def text(self, samples: np.ndarray, **options: Any) -> str:
        return str(self.hear(samples, **options)["text"].strip())

    def words(self, samples: np.ndarray) -> list[tuple[str, float, float]]:
        chunks = self.hear(samples, "word")["chunks"]
        return [(chunk["text"].strip(), *chunk["timestamp"]) for chunk in chunks]

    def language(self, samples: np.ndarray) -> str:
        features = self.pipeline.feature_extractor(samples, sampling_rate=RATE, return_tensors="pt")
        token = self.pipeline.model.detect_language(features.input_features)
        code = self.pipeline.tokenizer.decode(token).strip("<|>")
        return str(transformers.models.whisper.tokenization_whisper.LANGUAGES[code])


def main() -> None:
    clips = {name: samples_of(clip(name)) for name in CLIPS}
    tiny, base, dashwood = Whisper(TINY), Whisper(BASE), clips["librivox-0870.wav"]
    answers = {
        "computed_by": f"transformers {transformers.__version__}",
        TINY: {name: tiny.text(samples) for name, samples in clips.items()},
        BASE: {name: base.text(samples) for name, samples in clips.items()},
        "words": {name: tiny.words(clips[name]) for name in WAVS},
        "prompt": [PROMPT, tiny.text(dashwood, prompt=PROMPT)],
        "as_german": tiny.text(dashwood, language="de"),
        "from_german": tiny.text(dashwood, language="de", task="translate"),
    }
    lines = [f' "{key}": {json.dumps(value)}' for key, value in answers.items()]
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
