#!/usr/bin/env python3
"""Records what Pillow and torchvision make of small images, for the tests of crates/media.

pip install torch torchvision transformers pillow
"""

import json
import struct
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import resize
from transformers.image_transforms import convert_to_rgb

from support.tiny.pictures import exif, noisy_picture, saved
from support.tiny.vision_references import opened

FIXTURE = Path(__file__).parent.parent / "crates/media/fixtures/images.json"
WIDTH, HEIGHT = 11, 7


def png_of_16_bits(samples: np.ndarray) -> bytes:
    """Pillow reads colour in 16 bits, but does not write it."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    colour_type = {2: 4, 3: 2, 4: 6}[samples.shape[2]]
    header = struct.pack(">IIBBBBB", WIDTH, HEIGHT, 16, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def files() -> dict[str, bytes]:
    random = np.random.default_rng(0)
    rgba = Image.fromarray(random.integers(0, 256, (HEIGHT, WIDTH, 4), dtype=np.uint8))
    rgb, photo = rgba.convert("RGB"), noisy_picture(6, 12, 0).resize((18, 12))
    palette, deep = rgb.quantize(8), random.integers(0, 2**16, (HEIGHT, WIDTH, 4))
    frames = {"save_all": True, "append_images": [rgb.rotate(180)]}
    cmyk = Image.merge("CMYK", [*photo.split(), photo.rotate(180).convert("L")])
    return {
        "plain.png": saved(rgb),
        **{f"{mode}.png": saved(rgba.convert(mode)) for mode in ("RGBA", "L", "LA", "1")},
        "palette.png": saved(palette, transparency=2),
        **{f"16 bits x{count}.png": png_of_16_bits(deep[..., :count]) for count in (2, 3, 4)},
        **{f"turned {turn}.png": saved(rgb, exif=exif(turn)) for turn in range(2, 9)},
        "transparent.gif": saved(palette, "GIF", transparency=2),
        "animated.gif": saved(palette, "GIF", **frames),
        "lossless.webp": saved(rgba, "WEBP", lossless=True, exif=exif(8)),
        "lossy.webp": saved(photo, "WEBP"),
        "animated.webp": saved(rgb, "WEBP", lossless=True, **frames),
        "phone.jpg": saved(photo, "JPEG", exif=exif(6), optimize=True) + b"a trailer",
        "progressive.jpg": saved(photo, "JPEG", progressive=True, subsampling=0),
        "grey.jpg": saved(photo.convert("L"), "JPEG", optimize=True),
        "CMYK.jpg": saved(cmyk, "JPEG", optimize=True),
    }


def described(pixels: np.ndarray, **fields: Any) -> dict[str, Any]:
    return fields | {"size": [pixels.shape[1], pixels.shape[0]], "pixels": pixels.tobytes().hex()}


def main() -> None:
    drawn = files()
    decoded = [
        described(
            np.asarray(convert_to_rgb(opened(file), return_numpy=True)), name=name, file=file.hex()
        )
        for name, file in drawn.items()
    ]
    plain = torch.from_numpy(np.array(opened(drawn["plain.png"]))).permute(2, 0, 1)
    resized = [
        described(
            resize(plain, size, InterpolationMode(name)).permute(1, 2, 0).numpy(), filter=name
        )
        for name in ("bilinear", "bicubic", "lanczos")
        for size in ([3, 4], [9, 13], [HEIGHT, 5], [2, WIDTH])
    ]
    libraries = ", ".join(f"{name} {version(name)}" for name in ("pillow", "torchvision"))
    fields = {"computed_by": libraries, "decoded": decoded, "resized": resized}
    FIXTURE.parent.mkdir(exist_ok=True)
    FIXTURE.write_text(json.dumps(fields).replace('{"', '\n{"').lstrip() + "\n")


if __name__ == "__main__":
    main()
