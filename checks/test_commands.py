"""The commands, as a user runs them."""

import json
import math
import os
import pty
import pydoc_data.topics
import re
import select
import shutil
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest

from support.harness import KILN, PATIENCE_SECONDS, ROOT, SMOL, serving
from support.random_models import write_random
from support.tiny_models import write_hybrid

GREEDY = ["--device", "cpu", "--temperature", "0"]
QUESTION = "What is the capital of France?"
# What transformers answers.
ANSWER = "The capital of France is Paris."


def run(*command, **options):
    command = [str(word) for word in command]
    return subprocess.run(command, capture_output=True, text=True, input="", **options)


def kiln(*arguments):
    result = run(KILN, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def failure(*arguments):
    """The one message of a command that must fail."""
    result = run(KILN, *arguments)
    assert result.returncode in (1, 2) and result.stdout == "", result
    assert result.stderr.count("error:") == 1 and "panicked" not in result.stderr, result.stderr
    return result.stderr


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "tiny").mkdir()
    return write_hybrid(tmp_path / "tiny")


def test_run_prints_only_the_answer():
    assert kiln("run", SMOL, QUESTION, *GREEDY) == ANSWER + "\n"
    assert SMOL in kiln("list")


def test_run_reads_a_pipe_with_no_network():
    command, offline = [KILN, "run", SMOL, *GREEDY], os.environ | {"HF_HUB_OFFLINE": "1"}
    kiln("pull", SMOL)
    answer = subprocess.check_output(command, input=QUESTION + "\n", text=True, env=offline)
    assert answer == ANSWER + "\n"


def test_the_terminal_chat_remembers_and_can_be_stopped():
    child, terminal = pty.fork()
    if child == 0:
        os.execve(KILN, [KILN, "run", SMOL, *GREEDY], os.environ | {"TERM": "xterm"})

    def read_until(*texts):
        seen = ""
        for text in texts:
            start = len(seen)
            while text not in seen[start:]:
                assert select.select([terminal], [], [], PATIENCE_SECONDS)[0], seen
                seen += os.read(terminal, 1).decode(errors="replace")
        return seen

    read_until("> ")
    os.write(terminal, f"{QUESTION}\r".encode())
    assert "(0 cached)" in read_until(ANSWER, "tokens/s", "> ")
    os.write(terminal, b"Write a very long story about it.\r")
    read_until("\n", " the ")
    os.write(terminal, b"\x03")
    assert "(0 cached)" not in read_until("stopped", "> ")
    os.write(terminal, b"\x1b[A")
    read_until("long story")
    os.write(terminal, b"\x15/?\r")
    assert "tokens/s" not in read_until("forgets the conversation", "> ")
    os.write(terminal, b"/by\r")
    read_until("there is no /by;", "> ")
    os.write(terminal, b"/bye\r")
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture(scope="module")
def perplexity(tmp_path_factory):
    prose = tmp_path_factory.mktemp("prose") / "prose.txt"
    topics = pydoc_data.topics.topics
    prose.write_text("\n".join(topics[name] for name in sorted(topics))[:18000])

    def measure(kv_cache):
        flags = ["--device", "cpu", "--kv-cache", kv_cache, "--json"]
        return json.loads(kiln("perplexity", SMOL, prose, *flags))

    return measure("f16"), measure


@pytest.mark.parametrize(
    ("kv_cache", "rise", "shrink"),
    [("k8v4", 0.01, 2.4), ("k8v3", 0.03, 2.56), ("k4v3", 0.09, 3.76)],
)
def test_a_compressed_cache_costs_little_perplexity(perplexity, kv_cache, rise, shrink):
    plain, measure = perplexity
    compressed = measure(kv_cache)
    assert compressed["tokens"] == plain["tokens"] >= 4000
    assert plain["perplexity"] != compressed["perplexity"] <= plain["perplexity"] * (1 + rise)
    assert plain["kv_bytes_per_token"] == 30 * 2 * 3 * 64 * 2
    assert compressed["kv_bytes_per_token"] * shrink <= plain["kv_bytes_per_token"]


def test_bench_runs_a_bare_shape(tiny):
    flags = ["--device", "cpu", "--prefill", "0", "--decode", "4", "--streams", "3", "--profile"]
    report = json.loads(kiln("bench", tiny / "config.json", *flags, "--json"))
    assert report["weights"] == "random" and report["prefill_tokens_per_second"] is None
    assert 0 < report["decode_tokens_per_second"] < math.inf
    assert sum(kernel["calls"] for kernel in report["decode_profile"]) > 0


def test_bench_refuses_more_long_streams_than_there_are_windows(tmp_path):
    shape = write_random(tmp_path, "windowed") / "config.json"
    config = json.loads(shape.read_text())
    # The windows take 190 MB, and the one full layer a tenth of that.
    layers = ["sliding_attention"] * 23 + ["full_attention"]
    config["text_config"].update(
        layer_types=layers, num_hidden_layers=24, num_kv_shared_layers=0, sliding_window=1024
    )
    shape.write_text(json.dumps(config))
    bench = ["bench", shape, "--device", "cpu", "--max-memory", "200MB", "--text-only"]
    bench += ["--prefill", "0", "--decode", "4", "--streams", "32", "--repetitions", "1"]
    refusal = failure(*bench, "--depth", "1100")
    assert re.search(r"32 sequences at a time \(\d+ beyond the sliding window\)", refusal)
    assert "decode (32 x 4 tokens, 4 deep)" in kiln(*bench, "--depth", "4")


def test_bench_checks_wrong_drafts_in_every_step(tiny):
    def flops_a_call(*drafts):
        flags = ["--device", "cpu", "--prefill", "0", "--decode", "32", "--profile", "--json"]
        profile = json.loads(kiln("bench", tiny / "config.json", *flags, *drafts))["decode_profile"]
        linears = [kernel for kernel in profile if "linear" in kernel["kernel"].lower()]
        return sum(k["flops"] for k in linears) / sum(k["calls"] for k in linears)

    plain = flops_a_call()
    assert flops_a_call("--wrong-drafts", "0") == pytest.approx(plain)
    # The profile runs on to the end of the context, where drafts are cut short.
    assert 4.5 * plain < flops_a_call("--wrong-drafts", "4") <= 5 * plain


@pytest.mark.skipif(not shutil.which("chrt"), reason="sets Linux's scheduling policy")
def test_bench_profiles_an_engine_that_outruns_its_reader(tiny):
    # On one core under the batch policy, a thread that wakes does not interrupt the engine.
    starved = ["chrt", "--batch", "0", "taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    flags = ["--device", "cpu", "--prefill", "0", "--decode", "4", "--profile", "--json"]
    result = run(*starved, KILN, "bench", tiny / "config.json", *flags, check=True)
    assert json.loads(result.stdout)["decode_profile"]


def test_quantize_writes_a_model_and_overwrites_none(tiny, tmp_path):
    source, out = shutil.copytree(tiny, tmp_path / "source"), tmp_path / "quantized"
    for_tools = "additional_chat_templates/tool_use.jinja"
    (source / for_tools).parent.mkdir()
    (source / for_tools).write_text("{{ messages[-1].content }}")
    kiln("quantize", source, out, "--bits", "8", "--group-size", "32")
    assert (out / for_tools).read_text() == "{{ messages[-1].content }}"
    assert json.loads((out / "config.json").read_text())["quantization"]["bits"] == 8
    kiln("run", out, "hello", "--max-tokens", "2", *GREEDY)
    assert "exists" in failure("quantize", tiny, out)


def test_a_model_that_does_not_fit_is_refused_or_shortened():
    assert "269 MB" in failure("run", SMOL, QUESTION, *GREEDY, "--max-memory", "200MB")
    result = run(KILN, "run", SMOL, QUESTION, *GREEDY, "--max-memory", "450MB")
    assert result.stdout == ANSWER + "\n" and "shortened from 8192" in result.stderr


def test_a_server_starts_under_the_ceiling_that_its_refusal_names():
    refusal = failure("serve", SMOL, "--device", "cpu", "--port", "0", "--max-memory", "100MB")
    megabytes = re.search(r"needs (\d+) MB", refusal)[1]
    with serving(SMOL, "--max-memory", f"{megabytes}MB") as server:
        assert f"of the {megabytes} MB" in server.log()


def test_bad_input_is_named(tiny, tmp_path):
    assert "nowhere" in failure("run", tmp_path / "nowhere", "hello")
    assert "empty" in failure("run", tiny)
    assert "temperature" in failure("run", tiny, "hello", "--temperature", "-1")
    assert "kNvM" in failure("run", tiny, "hello", "--kv-cache", "k3v3")
    assert "vocabulary" in failure("run", SMOL, "hello", "--speculate", tiny)
    assert "absent.txt" in failure("perplexity", tiny, tmp_path / "absent.txt")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert str(port) in failure("serve", tiny, "--port", port)
    cut = Path(shutil.copytree(tiny, tmp_path / "cut"))
    os.truncate(cut / "model.safetensors", (cut / "model.safetensors").stat().st_size - 9)
    assert "model.safetensors" in failure("run", cut, "hello")


def test_doctor_tests_the_kernels_and_writes_their_metal_source(tiny, tmp_path):
    report = kiln("doctor", tiny, "--device", "gpu", "--metal-source", tmp_path / "metal")
    assert "attention" in report
    *_, speed, verdict = report.splitlines()
    assert speed.startswith("speed: ") and "tokens/s" in speed
    assert verdict == "verdict: the GPU passed every check"
    sources = [path.read_text() for path in (tmp_path / "metal").iterdir()]
    assert sources and all("#include <metal_stdlib>" in source for source in sources)


def test_doctor_says_that_a_kernel_is_off_with_the_one_that_it_needs(tiny):
    report = kiln("doctor", tiny, "--device", "gpu", "--disable-kernel", "cooperative_matmul")
    assert "cooperative_matmul: off (switched off)" in report
    assert "tile_matvec: off" in report


def test_the_release_archive_answers_outside_the_checkout(tmp_path):
    packed = run(ROOT / "scripts/package.sh", tmp_path, env=os.environ | {"KILN_BIN": KILN})
    assert packed.returncode == 0, packed.stderr
    with tarfile.open(packed.stdout.strip()) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    (binary,) = (tmp_path / "unpacked").glob("*/kiln")
    assert run(binary, "run", SMOL, QUESTION, *GREEDY, cwd=tmp_path).stdout == ANSWER + "\n"
    assert "--max-memory" in (binary.parent / "completions/_kiln").read_text()


def test_the_chat_example_answers():
    example = Path(KILN).parent / "examples/chat"
    assert run(example, SMOL, QUESTION).stdout.startswith(ANSWER + "\n[EndOfTurn")
