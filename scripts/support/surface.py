"""What programs can see of a binary: its commands, flags, reply fields and metrics."""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from support.harness import KILN, Server, serving
from support.recordings import RATE, TINY, write_wav
from support.samples import (
    AGENT,
    ANTHROPIC_TOOL,
    CHAT,
    CHAT_TOOL,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    RESPONSES_TOOL,
    asking,
)
from support.tiny_models import write_scripted

ASKED: dict[str, dict[str, Any]] = {
    CHAT: {"tools": [CHAT_TOOL], "logprobs": True, "top_logprobs": 1},
    COMPLETIONS: {"logprobs": 0, "echo": True},
    MESSAGES: {"tools": [ANTHROPIC_TOOL]},
    RESPONSES: {"tools": [RESPONSES_TOOL]},
}
# Their keys are tokens or come from the request.
OPAQUE = {"top_logprobs", "parameters", "input"}


def surface(folder: Path) -> set[str]:
    """One line for each thing that a program may rely on."""
    model = write_scripted(folder, AGENT)
    with serving(model, "--threads", "1") as text, serving(TINY) as speech:
        return {*commands(), *reports(model), *replies(text), *transcripts(speech, folder)}


def output(*arguments: str | Path) -> str:
    return subprocess.check_output([KILN, *arguments], text=True, stderr=subprocess.DEVNULL)


def commands() -> Iterator[str]:
    listed = output("--help").split("Commands:")[1].split("\n\n")[0]
    for command in re.findall(r"^  (\w+)", listed, re.MULTILINE):
        yield f"kiln {command}"
        text = "" if command == "help" else output(command, "--help")
        for short, flag, value in re.findall(r"^ +(?:(-\w), )?(--[\w-]+)( <)?", text, re.MULTILINE):
            for name in filter(None, [short, flag]):
                yield f"kiln {command} {name}{' VALUE' if value else ''}"


def fields(path: str, value: Any) -> Iterator[str]:
    """Each field with its type. One that is null may be given a value later."""
    if isinstance(value, dict):
        kind = value.get("type")
        path += f"({kind})" if isinstance(kind, str) else ""
        for key, inner in value.items():
            yield f"{path}.{key}"
            if key not in OPAQUE:
                yield from fields(f"{path}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from fields(f"{path}[]", inner)
    elif value is not None:
        yield f"{path}: " + {bool: "boolean", str: "string"}.get(type(value), "number")


def reports(model: Path) -> Iterator[str]:
    flags = ["--device", "cpu", "--json"]
    bench = output("bench", model, "--prefill", "8", "--decode", "2", *flags)
    yield from fields("kiln bench --json ", json.loads(bench))
    perplexity = output("perplexity", model, model / "config.json", *flags)
    yield from fields("kiln perplexity --json ", json.loads(perplexity))


def replies(server: Server) -> Iterator[str]:
    for route, asked in ASKED.items():
        request = asking(route, **asked)
        yield from fields(f"{route} ", server.post(route, **request))
        events = server.events(route, **request, stream_options={"include_usage": True})
        yield from fields(f"{route} stream ", events)
        refusal = server.http.post(route, json=request | {"temperature": "warm"})
        yield from fields(f"{route} {refusal.status_code} ", refusal.json())
    for route, request in {
        f"{MESSAGES}/count_tokens": asking(MESSAGES),
        "/tokenize": {"prompt": "Hi", "return_token_strs": True},
        "/detokenize": {"tokens": [72]},
    }.items():
        yield from fields(f"{route} ", server.post(route, **request))
    for route in ["/health", "/v1/models", "/v1/models/other"]:
        reply = server.http.get(route)
        yield from fields(f"{route} {reply.status_code} ", reply.json())
    yield from (f"/metrics {name}" for name in server.metrics())
    yield from re.findall(r"^# TYPE .*", server.http.get("/metrics").text, re.MULTILINE)


def transcripts(server: Server, folder: Path) -> Iterator[str]:
    times = np.arange(2 * RATE) / RATE
    tone = write_wav(folder / "tone.wav", 0.3 * np.sin(2 * np.pi * 220 * times)).read_bytes()
    for task, form in [
        ("transcriptions", {"include[]": "logprobs"}),
        (
            "transcriptions",
            {"response_format": "verbose_json", "timestamp_granularities[]": "word"},
        ),
        ("translations", {}),
    ]:
        route, form = f"/v1/audio/{task}", form | {"language": "en", "max_completion_tokens": "8"}
        reply = server.http.post(route, data=form, files={"file": tone})
        yield from fields(f"{route} {reply.status_code} ", reply.json())
