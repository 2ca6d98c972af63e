"""The prefix cache outlasts a restart and a swap, and changes no answer."""

import json
import os
import subprocess
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pytest

from support.harness import KILN, Server, serving, user, wait_until
from support.images import SMOLVLM, data_url, questions
from support.random_models import greedy_chat, write_random
from support.samples import CHAT
from support.tiny_models import write_scripted

SYSTEM = {"role": "system", "content": "Answer in as few words as the question allows. " * 3}
FIRST = [SYSTEM, user("Which of the rivers that I listed yesterday is the longest? " * 4)]
REST = [{"role": "assistant", "content": "The first."}, user("And the shortest?")]
WRITTEN = "kiln_disk_cache_written_bytes_total"
# The op cases' limit for a whole network with f16 operands, on logits of about 1.
GPU_TOLERANCE = 2e-2


@pytest.fixture(autouse=True)
def home(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def keeping(model: str | Path, *flags: str, device: str = "cpu") -> AbstractContextManager[Server]:
    return serving(model, "--disk-cache", "1GB", "--threads", "1", *flags, device=device)


def cached(usage: Any) -> int:
    return int(usage["prompt_tokens_details"]["cached_tokens"])


def cache_command(*arguments: str) -> str:
    return subprocess.check_output([KILN, "cache", *arguments], text=True)


def model_of(kind: str, folder: Path) -> Path:
    if kind != "dense":
        return write_random(folder, kind)
    folder.mkdir()
    return write_scripted(folder, ["One", " two"])


@pytest.mark.parametrize(
    ("kind", "cache"),
    [
        ("dense", "f16"),
        ("hybrid", "k8v4"),
        ("windowed", "f16"),
        ("mla", "k4v3"),
        ("mamba", "f16"),
        ("sparse", "k8v4"),
    ],
)
def test_the_next_turn_after_a_restart_and_after_a_swap(tmp_path, kind, cache):
    model, flags = model_of(kind, tmp_path / "model"), ["--kv-cache", cache]
    with serving(model, *flags) as server:
        cold = [greedy_chat(server, FIRST + REST * turns, 8)[0] for turns in (1, 2)]
    with keeping(model, *flags) as server:
        last_prompt = greedy_chat(server, FIRST, 8)[1]["prompt_tokens"]
    with keeping(model, *flags) as server:
        for turns, expected in enumerate(cold, 1):
            choice, usage = greedy_chat(server, FIRST + REST * turns, 8)
            assert choice == expected
            assert last_prompt - cached(usage) <= 64
            assert server.metrics()["kiln_disk_cache_hits_total"] == turns
            last_prompt = usage["prompt_tokens"]
            subprocess.run([KILN, "stop", str(model), "--url", server.url], check=True)


def test_a_restart_on_the_gpu(tmp_path):
    model, flags = write_random(tmp_path / "model", "hybrid"), ["--max-model-len", "1024"]
    with keeping(model, *flags, device="gpu") as server:
        cold, first = greedy_chat(server, FIRST, 4)
    with keeping(model, *flags, device="gpu") as server:
        warm, usage = greedy_chat(server, FIRST, 4)
    assert first["prompt_tokens"] - cached(usage) <= 64
    expected = [token["logprob"] for token in cold["logprobs"]["content"]]
    found = [token["logprob"] for token in warm["logprobs"]["content"]]
    assert found == pytest.approx(expected, abs=GPU_TOLERANCE)


def test_a_real_picture_is_not_encoded_again():
    file, question = questions()["circle"]
    picture = {"type": "image_url", "image_url": data_url(file)}
    first = [user([picture, {"type": "text", "text": question + " Be brief, and plain." * 3}])]
    with keeping(SMOLVLM) as server:
        cold, before = greedy_chat(server, first, 4)
    with keeping(SMOLVLM) as server:
        warm, usage = greedy_chat(server, first, 4)
        assert server.metrics()["kiln_encoder_steps_total"] == 0
    assert warm == cold
    assert before["prompt_tokens"] - cached(usage) <= 64


def test_a_changed_weight_is_a_miss_even_under_the_old_date(tmp_path):
    model = write_random(tmp_path / "model", "hybrid")
    with keeping(model) as server:
        greedy_chat(server, FIRST, 1)
    weights = model / "model.safetensors"
    dates = weights.stat()
    with weights.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(weights, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    with keeping(model) as server:
        assert cached(greedy_chat(server, FIRST, 1)[1]) == 0


def test_damaged_files_draw_one_warning_and_a_kill_keeps_the_pages(tmp_path, home):
    model = write_random(tmp_path / "model", "mla")
    with keeping(model) as server:
        expected, usage = greedy_chat(server, FIRST, 8)
        pages = usage["prompt_tokens"] // 16
        wait_until(lambda: len(list(home.glob("*/*/*.page"))) == pages, "the pages are written")
        server.process.kill()
    with keeping(model) as server:
        assert cached(greedy_chat(server, FIRST, 8)[1]) >= 16 * (pages - 1)
    for page in home.glob("*/*/*.page"):
        assert b"river" not in page.read_bytes()
        page.write_bytes(page.read_bytes()[::-1])
    with keeping(model) as server:
        choice, usage = greedy_chat(server, FIRST, 8)
        greedy_chat(server, [SYSTEM, user("Another question")], 8)
        assert (choice, cached(usage)) == (expected, 0)
        assert server.log().count("warning: the disk cache") == 1


def test_salts_keep_clients_apart_and_the_command_shows_and_empties_it(tmp_path):
    model = write_random(tmp_path / "model", "hybrid")

    def hit(server: Server, salt: str) -> bool:
        return cached(server.post(CHAT, messages=FIRST, max_tokens=1, cache_salt=salt)["usage"]) > 0

    with keeping(model) as server:
        assert [hit(server, salt) for salt in "aba"] == [False, False, True]
    with keeping(model) as server:
        assert [hit(server, salt) for salt in "cb"] == [False, True]
    (usage,) = json.loads(cache_command("--json"))["models"]
    assert (usage["model"], usage["snapshots"]) == (str(model), 6)
    assert str(model) in cache_command()
    assert cache_command("clear").startswith("freed")
    with serving(model, "--disk-cache", "off") as server:
        assert not hit(server, "a")
    assert json.loads(cache_command("--json"))["bytes"] == 0


def test_fifty_turns_write_their_pages_once_and_a_few_snapshots(tmp_path):
    messages: list[Any] = [SYSTEM]
    with keeping(write_random(tmp_path / "model", "hybrid"), "--max-model-len", "4096") as server:
        for turn in range(50):
            messages += [user(f"Step {turn}")]
            greedy_chat(server, messages, 20)
            messages += [{"role": "assistant", "content": "Done"}]
        final = greedy_chat(server, messages[:-1], 1)[1]["prompt_tokens"]
        subprocess.run([KILN, "stop", server.model, "--url", server.url], check=True)
        written = server.metrics()[WRITTEN]
    (usage,) = json.loads(cache_command("--json"))["models"]
    assert usage["pages"] <= 1.1 * final / 16
    assert usage["snapshots"] <= 3
    assert written <= usage["bytes"]
