#!/usr/bin/env python3
"""Records tiny models with towers, and their replies to chats with images, for crates/kiln.

    pip install torch torchvision transformers accelerate pillow 'mlx[cpu]' mlx-lm mlx-vlm
    scripts/make_vision_fixtures.py [CASE...]

As in make_fixtures.py, no weights are recorded.
"""

import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mlx_vlm.convert import convert

from make_fixtures import fold
from support.tiny import vision
from support.tiny.pictures import noisy_picture, saved
from support.tiny.vision_references import Message, MlxVlm, Transformers

FIXTURES = Path(__file__).parent.parent / "crates/kiln/fixtures/vision"
# One for each tower.
ALSO_IN_MLX = ("gemma4", "qwen3_vl", "smolvlm")
TOKENS = 4
PATCH = 4
# Qwen's processor shrinks the first, keeps about the size of the second, and enlarges the third.
PICTURES = {"wide.png": (150, 61), "tall.png": (44, 60), "small.png": (13, 12)}
PICTURES["tall_twin.png"] = PICTURES["tall.png"]
FIRST = [["user", ["Compare ", "wide.png", " with ", "tall.png", "Do they differ?"]]]
CHATS: dict[str, list[Any]] = {
    "two images": FIRST,
    "text": [["user", ["No picture here, only words."]]],
    "second turn": [*FIRST, ["assistant", ["Yes."]], ["user", ["small.png", "And this?"]]],
}


def with_files(chat: list[Any]) -> list[Message]:
    def load(part: str) -> str | bytes:
        return (FIXTURES / part).read_bytes() if part in PICTURES else part

    return [(role, list(map(load, parts))) for role, parts in chat]


def record(name: str, folder: Path, original: Path | None = None) -> None:
    """`original` is what mlx-vlm converted the folder from, if it did."""
    recipes = vision.redraw(folder)
    library = "mlx-vlm" if original else "transformers"
    reference = MlxVlm(folder, original) if original else Transformers(folder)
    fields: dict[str, Any] = {"computed_by": f"{library} {version(library)}"}
    files = ["config.json", "preprocessor_config.json", "processor_config.json"]
    fields["files"] = {
        file: json.loads((folder / file).read_text()) for file in files if (folder / file).exists()
    }
    settings = json.loads(((original or folder) / "tokenizer_config.json").read_text())
    fields["files"]["tokenizer_config.json"] = settings
    for title, chat in CHATS.items():
        fields[title] = reference.reply(with_files(chat), TOKENS)._asdict()
    fields["tensors"] = fold(recipes)
    lines = (f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in fields.items())
    (FIXTURES / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(name)


def main() -> None:
    FIXTURES.mkdir(parents=True, exist_ok=True)
    for seed, (file, size) in enumerate(PICTURES.items()):
        (FIXTURES / file).write_bytes(saved(noisy_picture(*size, seed), optimize=True))
    (FIXTURES / "chats.json").write_text(json.dumps(CHATS) + "\n")
    (FIXTURES / "tokenizer.json").write_text(vision.tokenizer().to_str() + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or vision.CASES:
            folder, copy = Path(scratch, name), Path(scratch, f"{name}_mlx")
            vision.write(name, folder, seed=0, patch=PATCH)
            record(name, folder)
            if name in ALSO_IN_MLX:
                convert(str(folder), str(copy), quantize=True)
                record(copy.name, copy, folder)


if __name__ == "__main__":
    main()
