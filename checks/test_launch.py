"""`kiln launch` with stand-ins for the agents, and `kiln run --file`. The real agents are in
`manual/test_real_agents.py`."""

import json
import os
import subprocess
import sys

import httpx
import pytest

from support.harness import KILN, free_port

STAND_IN = """
import json, os, sys, urllib.request
if url := os.environ.get("ANTHROPIC_BASE_URL"):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url + "/health")
print(json.dumps({"arguments": sys.argv[1:], "environment": dict(os.environ)}))
sys.exit(7)
"""


@pytest.fixture
def launch(tmp_path):
    for name in ("claude", "codex", "opencode"):
        (tmp_path / name).write_text(f"#!{sys.executable}{STAND_IN}")
        (tmp_path / name).chmod(0o755)

    def run(*arguments, path=tmp_path):
        environment = {"PATH": str(path), "HOME": str(tmp_path / "home")}
        command = [KILN, "launch", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert not (tmp_path / "home").exists()
        return result

    return run


def test_each_agent_is_told_the_running_server_its_model_and_its_context(launch, plain):
    def told(agent):
        result = launch(agent, "--url", plain.url, "--", "--url", "a b")
        assert result.returncode == 7, result.stderr
        seen = json.loads(result.stdout)
        assert seen["arguments"][-2:] == ["--url", "a b"]
        return seen["arguments"], seen["environment"]

    _, environment = told("claude")
    assert (environment["ANTHROPIC_BASE_URL"], environment["ANTHROPIC_API_KEY"]) == (plain.url, "")
    assert environment["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "tiny/plain"
    arguments, _ = told("codex")
    assert {'model="tiny/plain"', "model_context_window=32768"} <= set(arguments)
    config = json.loads(told("opencode")[1]["OPENCODE_CONFIG_CONTENT"])
    assert config["provider"]["kiln"]["models"]["tiny/plain"]["limit"]["context"] == 32768


def test_a_server_is_started_for_the_agent_and_stops_with_it(launch, plain_folder):
    flags = ["--device", "cpu", "--max-model-len=999"]
    result = launch("claude", plain_folder, "--new-server", *flags)
    assert result.returncode == 7, result.stderr
    environment = json.loads(result.stdout)["environment"]
    assert environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "999"
    with pytest.raises(httpx.ConnectError):
        httpx.get(environment["ANTHROPIC_BASE_URL"], trust_env=False)


def test_a_launch_that_cannot_work_names_the_cause(launch, plain, tmp_path):
    (tmp_path / "empty").mkdir()
    failures = [
        (launch("codex", "--url", plain.url, path=tmp_path / "empty"), "@openai/codex"),
        (launch("codex", "other/model", "--url", plain.url), "tiny/plain"),
        (launch("codex", "--url", f"127.0.0.1:{free_port()}"), "no server answers"),
        (launch("codex", tmp_path / "empty", "--new-server"), "config.json"),
    ]
    for result, cause in failures:
        assert result.returncode == 1 and cause in result.stderr, result.stderr


def test_run_reads_files_and_warns_of_a_pipe_that_it_does_not_read(plain_folder, tmp_path):
    def run(*arguments, piped=b""):
        (tmp_path / "input").write_bytes(piped)
        command = [KILN, "run", plain_folder, "--device", "cpu", "--max-model-len", "200", "Hi"]
        with (tmp_path / "input").open() as stdin:
            result = subprocess.run([*command, *arguments], stdin=stdin, capture_output=True)
        return os.fsdecode(result.stderr)

    (tmp_path / "long.txt").write_text("word " * 100, encoding="utf-16")
    assert "too long" in run("--file", tmp_path / "long.txt")
    assert "too long" in run("--file", "-", piped=b"word " * 100)
    assert "not UTF-8" in run("--file", "-", piped=b"\xff\x00\xfd")
    assert "`--file -`" in run(piped=b"word " * 100) and "--file" not in run()
