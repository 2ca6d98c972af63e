"""Real speech for the checks. `KILN_AUDIO` names a folder with the clips below."""

import os
import re
import subprocess
import wave
from difflib import SequenceMatcher
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import pytest

RATE = 16000
TINY, BASE = "openai/whisper-tiny", "openai/whisper-base"
# samples/jfk.* of whisper.cpp, tests/jfk.flac of openai/whisper, and pocketsphinx's LibriVox data.
WAVS = ("jfk.wav", "librivox-0870.wav", "librivox-0890.wav")
CLIPS = (*WAVS, "jfk.flac", "jfk.mp3")


def clip(name: str) -> Path:
    folder = os.environ.get("KILN_AUDIO")
    if not folder:
        pytest.skip(f"set KILN_AUDIO to a folder with {', '.join(CLIPS)}")
    return Path(folder) / name


def words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def ffmpeg(source: Path, *arguments: str | Path) -> bytes:
    """Its standard output."""
    command = ["ffmpeg", "-v", "error", "-nostdin", "-y", "-i", source, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def samples_of(path: Path) -> np.ndarray:
    mono = ffmpeg(path, "-ac", "1", "-ar", str(RATE), "-f", "s16le", "-")
    return np.frombuffer(mono, np.int16).astype(np.float32) / 32768


def write_wav(path: Path, samples: np.ndarray) -> Path:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 32768).round().clip(-32768, 32767).astype("<i2").tobytes())
    return path


def medley(seconds: int, seed: int) -> tuple[np.ndarray, list[tuple[str, float, float]]]:
    """Clips at random with pauses between them, and each one's name, start and end."""
    random, clips = Random(seed), {name: samples_of(clip(name)) for name in WAVS}
    parts, truth, length = [], [], 0
    while length < seconds * RATE:
        name = random.choice(WAVS)
        pause = np.zeros(int(random.uniform(0.3, 4) * RATE), np.float32)
        truth.append((name, length / RATE, (length + len(clips[name])) / RATE))
        parts += [clips[name], pause]
        length += len(clips[name]) + len(pause)
    return np.concatenate(parts), truth


def check_medley(
    segments: list[Any], truth: list[tuple[str, float, float]], texts: dict[str, str]
) -> None:
    """Each clip's words lie within a second of where it is. A small model mishears a few."""
    left = list(segments)
    for name, start, end in truth:
        own = [segment for segment in left if segment.end <= end + 1]
        assert own == left[: len(own)], "the segments are out of order"
        del left[: len(own)]
        assert own, f"{name} at {start} is missing"
        assert abs(own[0].start - start) <= 1, own
        assert abs(own[-1].end - end) <= 1, own
        heard = words("".join(segment.text for segment in own))
        assert SequenceMatcher(None, heard, words(texts[name])).ratio() > 0.75, own
    assert not left
