"""The real coding agents on a scripted model, and agent libraries on a real one.

    checks/manual/run.sh agents

Each client talks only to the server that its test starts, with telemetry and updates off.
"""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.harness import KILN, PATIENCE_SECONDS, serving
from support.samples import CHAT, asking, calls_of, offering, pieces_of
from support.tiny_models import TEMPLATE, write_scripted

QUESTION = "What is the weather in Paris?"
COMMAND = "echo kiln > proof.txt"
# Each agent's arguments for one task, and a call of its shell tool.
AGENTS = {
    "claude": (["-p", "Go.", "--allowedTools", "Bash"], "Bash", {"command": COMMAND}),
    "codex": (["exec", "--skip-git-repo-check", "Go."], "exec_command", {"cmd": COMMAND}),
    "opencode": (["run", "Go."], "bash", {"command": COMMAND}),
}
QUIET = {
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "npm_config_offline": "true",
}
QUIET_CODEX = """check_for_update_on_startup = false
sandbox_mode = "workspace-write"
analytics.enabled = false
feedback.enabled = false
features.plugins = false
"""


def write_caller(folder, name, arguments):
    """Makes one call. After a result, or with no tools, its prompt ends in `~`, and it answers."""
    call = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    pieces = pieces_of(call, 12)
    cue = "{%- if not tools or 'tool' in messages | map(attribute='role') %}{{- '~' }}{%- endif %}"
    write_scripted(folder, [*pieces, "~", "All done."], template=TEMPLATE + cue)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 18}))
    weights = load_file(folder / "model.safetensors")
    head = weights["lm_head.weight"]
    end = config["eos_token_id"][0]
    head[end], head[ord("~")] = np.maximum(head[end], head[ord("~")]), 0
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("agent", AGENTS)
def test_a_launched_agent_runs_a_tool_and_hits_the_cache(tmp_path, agent):
    arguments, tool, call = AGENTS[agent]
    model, home, project = (tmp_path / name for name in ("model", "home", "project"))
    for folder in (model, home / ".codex", project):
        folder.mkdir(parents=True)
    (home / ".codex/config.toml").write_text(QUIET_CODEX)
    with serving(write_caller(model, tool, call), "--served-model-name", "scripted") as server:
        result = subprocess.run(
            [KILN, "launch", agent, "--url", server.url, "--", *arguments],
            env={"PATH": os.environ["PATH"], "HOME": str(home), "PWD": str(project), **QUIET},
            cwd=project,
            input="",
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        log = server.log()
    print(log, result.stdout, result.stderr)
    assert result.returncode == 0 and "All done." in result.stdout
    assert (project / "proof.txt").read_text() == "kiln\n"
    turns = re.findall(r" 200 (\w+) prompt_tokens=(\d+) cached_tokens=(\d+)", log)
    called = [ending for ending, _, _ in turns].index("tool_calls")
    assert int(turns[-1][2]) >= int(turns[called][1]) - 32


@pytest.fixture(scope="module")
def real():
    with serving("HuggingFaceTB/SmolLM2-1.7B-Instruct", "--max-model-len", "2048") as server:
        yield server


@pytest.fixture
def pointed(real, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{real.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    return real.model


def test_sampled_replies_hold_no_call_that_fails_its_schema(real):
    def record(**properties):
        listed = {"properties": properties, "required": list(properties)}
        return {"type": "object", **listed, "additionalProperties": False}

    schemas = {
        "get_weather": record(city={"type": "string"}, unit={"enum": ["celsius", "fahrenheit"]}),
        "set_timer": record(minutes={"type": "integer", "minimum": 1}),
    }
    questions = ["Hello!", QUESTION, QUESTION, "Is it cold in Oslo?", "Set a timer for an hour."]

    def ask(seed):
        body = asking(CHAT, questions[seed % 5], 80, tools=offering(CHAT, schemas), seed=seed)
        return real.post(CHAT, **body, temperature=1)

    with ThreadPoolExecutor(25) as pool:
        replies = [ask(0), *pool.map(ask, range(1, 50))]
    whole = [it for it in replies if it["choices"][0]["finish_reason"] != "length"]
    calls = [call for reply in whole for call in calls_of(CHAT, reply)]
    print(len(calls), "calls in", len(whole), "whole replies")
    assert len(calls) >= 20
    for name, arguments in calls:
        jsonschema.validate(arguments, schemas[name])


def weather_tool(cities):
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return "Sunny, 23 degrees"

    return get_weather


def assert_answered(cities, text):
    print(cities, repr(text))
    assert "Paris" in cities[0] and "23" in text and "<tool" not in text


def test_a_tool_loop_in_pydantic_ai(pointed):
    from pydantic_ai import Agent

    cities = []
    agent = Agent(f"openai:{pointed}", tools=[weather_tool(cities)])
    assert_answered(cities, agent.run_sync(QUESTION).output)


def test_a_tool_loop_in_the_openai_agents_sdk(pointed):
    from agents import Agent, OpenAIProvider, Runner, function_tool

    cities = []
    model = OpenAIProvider().get_model(pointed)
    agent = Agent(name="Helper", model=model, tools=[function_tool(weather_tool(cities))])
    assert_answered(cities, Runner.run_sync(agent, QUESTION).final_output)


def test_a_tool_loop_in_vercel_s_ai_sdk(pointed):
    script = Path(__file__).parent / "clients/tool_loop.js"
    result = subprocess.run(["node", script, pointed, QUESTION], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert_answered(**json.loads(result.stdout))
