"""A video is heard as a player plays it."""

import json
import subprocess
from pathlib import Path

import pytest

from support.harness import KILN
from support.recordings import TINY, clip, ffmpeg, words

PICTURE = "-f lavfi -i color=s=64x64:r=5:d=22"
LATE = f"{PICTURE} -itsoffset 10 -i SPEECH -map 1 -map 2"
HEVC = "-c:v libx265 -x265-params log-level=none:bframes=0"
SECOND_TRACK = (
    f"{PICTURE} -f lavfi -i anullsrc=d=11 -map 1 -map 2 -map 0"
    " -c:a aac -disposition:a:0 0 -disposition:a:1 default"
)
# What ffmpeg is told after its first input, the speech; and when that speech starts.
VIDEOS = {
    "late.mp4": (LATE, 10),
    "late.mkv": (f"{LATE} -c:a libopus", 10),
    "late_fragments.mp4": (f"{LATE} {HEVC} -movflags frag_keyframe+empty_moov", 10),
    "hevc.mp4": (f"{PICTURE} {HEVC}", 0),
    "hevc.mov": (f"{PICTURE} {HEVC}", 0),
    "second_track.mp4": (SECOND_TRACK, 0),
    "second_track.mkv": (SECOND_TRACK, 0),
    "stereo.mp2": ("-ac 2 -ar 44100", 0),
    "inverted.opus": ("-af pan=stereo|c0=c0|c1=-1*c0", 0),
}
REFUSED = {
    "surround.m4a": ("-ac 6", "AAC with 6 channels"),
    "mono.mp2": ("-ar 44100 -b:a 384k", "mono MP2"),
    "dolby.mp4": ("-c:a ac3 -ar 48000", "ac-3"),
}


def made(path: Path, arguments: str) -> Path:
    speech = clip("jfk.wav")
    ffmpeg(speech, *(speech if word == "SPEECH" else word for word in arguments.split()), path)
    return path


def transcribe(path: Path) -> subprocess.CompletedProcess[str]:
    command = [KILN, "transcribe", "--device", "cpu", "--format", "json", TINY, str(path)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", VIDEOS)
def test_the_speech_is_heard_at_its_time(name: str, tmp_path: Path) -> None:
    arguments, start = VIDEOS[name]
    heard = json.loads(transcribe(made(tmp_path / name, arguments)).stdout)
    assert words(heard["text"])[:5] == ["and", "so", "my", "fellow", "americans"]
    assert heard["segments"][0]["start"] == pytest.approx(start, abs=1)
    assert heard["duration"] == pytest.approx(start + 11, abs=0.15)


def test_what_was_trimmed_off_is_not_heard(tmp_path: Path) -> None:
    whole, trimmed = made(tmp_path / "whole.mp4", PICTURE), tmp_path / "trimmed.mp4"
    trim = ["ffmpeg", "-v", "error", "-ss", "3", "-i", str(whole), "-c", "copy", str(trimmed)]
    subprocess.run(trim, check=True, stdin=subprocess.DEVNULL)
    heard = json.loads(transcribe(trimmed).stdout)
    assert "americans" not in words(heard["text"])
    assert "country" in words(heard["text"])
    assert heard["duration"] == pytest.approx(8, abs=0.05)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_decoded_is_named(name: str, tmp_path: Path) -> None:
    arguments, reason = REFUSED[name]
    assert reason in transcribe(made(tmp_path / name, arguments)).stderr
