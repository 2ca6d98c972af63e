"""Image parts, as each API spells them."""

import base64
from typing import Any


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
