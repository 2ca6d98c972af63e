"""Draws pictures, and saves them as image files."""

import io
from typing import Any

import numpy as np
from PIL import Image

ORIENTATION = 0x0112


def noisy_picture(width: int, height: int, seed: int) -> Image.Image:
    """Blocks of random colour, whose edges show a wrong filter."""
    colours = np.random.default_rng(seed).integers(0, 256, (height // 5 + 1, width // 7 + 1, 3))
    blocks = colours.astype(np.uint8).repeat(5, axis=0).repeat(7, axis=1)
    return Image.fromarray(blocks[:height, :width])


def saved(picture: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def exif(orientation: int) -> bytes:
    tags = Image.Exif()
    tags[ORIENTATION] = orientation
    return tags.tobytes()
