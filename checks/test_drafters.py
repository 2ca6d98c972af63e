"""Models' own drafters through the commands and the server, on tiny random checkpoints."""

import json
import subprocess

import pytest

from support.harness import KILN, ROOT, serving, user
from support.random_models import greedy_chat, random_tensors, write_random

PROMPTS = ["Count to ten.", "Why is that? " * 9]


def kiln(*words):
    return subprocess.run([KILN, *map(str, words)], capture_output=True, text=True, check=False)


def write_drafter(name, folder, file="model.safetensors"):
    fixture = json.loads((ROOT / f"crates/kiln/fixtures/drafters/{name}.json").read_text())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / file).write_bytes(random_tensors(fixture))
    if fixture["config"]:
        (folder / "config.json").write_text(json.dumps(fixture["config"]))


def snapshot(cache, name):
    repository = cache / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("c0ffee")
    return repository / "snapshots/c0ffee"


def replies(model, *flags):
    with serving(model, *flags) as server:
        choices = [greedy_chat(server, [user(prompt)], 40)[0] for prompt in PROMPTS]
        return choices, server.metrics()


@pytest.mark.parametrize(
    ("kind", "fixture", "published"),
    [
        ("windowed", "gemma4_assistant", "google/tiny-assistant"),
        ("hybrid", "dflash", "z-lab/tiny-DFlash"),
    ],
)
def test_a_published_drafter_on_disk_drafts_unasked(
    tmp_path, monkeypatch, kind, fixture, published
):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model = "someone/tiny-4bit"
    write_random(snapshot(tmp_path, model), kind)
    assert "no published drafter" in kiln("pull", model, "--drafter").stderr
    folder = snapshot(tmp_path, published)
    write_drafter(fixture, folder)
    assert (
        json.loads(kiln("show", model, "--device", "cpu", "--json").stdout)["drafter"] == published
    )
    assert str(folder) in kiln("pull", model, "--drafter").stdout

    choices, metrics = replies(model, "--draft-length", "2")
    assert choices == replies(model, "--speculate", "off")[0]
    # A lookup alone would find a match in few of the steps.
    assert metrics["kiln_draft_tokens_total"] > 1.5 * metrics["kiln_steps_total"]


def test_a_head_that_is_gone_is_skipped_with_a_line_or_refused(tmp_path):
    config = write_random(tmp_path, "hybrid") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"mtp_num_hidden_layers": 1}))
    command = ["run", tmp_path, "Hello", "--device", "cpu", "--threads", "1", "--max-tokens", "4"]
    unasked, asked = kiln(*command), kiln(*command, "--speculate", "mtp")
    assert (unasked.returncode, asked.returncode) == (0, 1)
    assert all("`mtp_num_hidden_layers` announces it" in it.stderr for it in (unasked, asked))

    write_drafter("qwen3_5_mtp", tmp_path, "mtp.safetensors")
    assert "drafts with its MTP head" in kiln(*command).stderr


def test_the_benchmark_lets_as_many_tokens_pass_as_it_is_told(tmp_path):
    flags = ["--prefill", "0", "--decode", "300", "--depth", "16", "--repetitions", "1", "--json"]
    flags += ["--device", "cpu", "--threads", "1", "--acceptance", "60", "--draft-length", "1"]
    report = json.loads(
        kiln("bench", write_random(tmp_path, "hybrid") / "config.json", *flags).stdout
    )
    assert report["accepted_tokens"] / report["drafted_tokens"] == pytest.approx(0.6, abs=0.1)
