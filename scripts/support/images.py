"""Pictures that the checks draw, and image parts as each API spells them."""

import base64
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from support.tiny.pictures import exif, saved

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ANSWERS = Path(__file__).parents[2] / "checks/smolvlm_answers.json"
ANSWER_TOKENS = 24


def questions() -> dict[str, tuple[bytes, str]]:
    """Pictures and what is asked about them. They are narrow, so that they make few tiles."""
    circle = Image.new("RGB", (400, 100), "white")
    ImageDraw.Draw(circle).ellipse((160, 10, 240, 90), fill="red")
    squares = Image.new("RGBA", (90, 360), (0, 0, 0, 0))
    for top in (30, 150, 270):
        ImageDraw.Draw(squares).rectangle((15, top, 75, top + 60), fill="blue")
    scene = Image.new("RGB", (2400, 600), "skyblue")
    ImageDraw.Draw(scene).rectangle((0, 400, 2400, 600), fill="green")
    ImageDraw.Draw(scene).ellipse((1900, 60, 2140, 300), fill="yellow")
    sideways = scene.transpose(Image.Transpose.ROTATE_90)
    describe = "Describe this picture in one sentence."
    return {
        "circle": (saved(circle), "What is in this image?"),
        "squares": (saved(squares), "How many shapes are there, and what colour are they?"),
        "scene": (saved(scene, "JPEG", quality=90), describe),
        "scene from a phone": (saved(sideways, "JPEG", quality=90, exif=exif(6)), describe),
    }


def data_url(file: bytes) -> str:
    # The bytes decide the format, whatever the URL says.
    return "data:image/png;base64," + base64.b64encode(file).decode()


def chat_message(role: str, parts: list[str | bytes]) -> dict[str, Any]:
    def block(part: str | bytes) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": data_url(part)}}

    return {"role": role, "content": [block(part) for part in parts]}


def anthropic_image(file: bytes) -> dict[str, Any]:
    data = base64.b64encode(file).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def responses_image(file: bytes) -> dict[str, Any]:
    return {"type": "input_image", "image_url": data_url(file)}
