"""Requests that are costly to read, to hold or to answer, and clients that misbehave."""

import json
import os
import random
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from support.harness import Server, user
from support.samples import CHAT, COMPLETIONS

COUNT = "/v1/messages/count_tokens"
SHORT = {"prompt": "Hi", "max_tokens": 1}
UNREAD = {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 400, "ignore_eos": True}
AMBIGUOUS = 'start: e\ne: e "+" e | e "*" e | N\nN: /[0-9]/'
RIGHT_RECURSIVE = 'start: list\nlist: ITEM | ITEM "," list\nITEM: /[a-z]/'


def hexadecimal(length: int) -> str:
    return random.Random(0).randbytes(length // 2).hex()


def tools(count: int, seed: int = 0, paths: int = 1) -> list[dict[str, Any]]:
    def tool(index: int) -> dict[str, Any]:
        path = {"type": "string", "description": "Where"}
        properties = {
            **{f"path_{index + place}": path for place in range(paths)},
            "mode": {"enum": ["read", "write"]},
            "lines": {"type": "array", "items": {"type": "integer"}},
        }
        parameters = {"type": "object", "properties": properties, "required": ["mode"]}
        function = {"name": f"tool_{seed}_{index}", "parameters": parameters}
        return {"type": "function", "function": function}

    return [tool(index) for index in range(count)]


def long_string(tokens: int) -> dict[str, Any]:
    """Each character takes the grammar's lexer to a new state."""
    schema = {"type": "string", "minLength": 9000, "maxLength": 10_000}
    return {"messages": [user("Go")], "guided_json": schema, "max_tokens": tokens}


def together(server: Server, route: str, bodies: Sequence[Any]) -> list[httpx.Response]:
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: server.http.post(route, json=body), bodies))


def assert_answered_or_told_why(response: httpx.Response) -> None:
    """A refusal names the limit, or says when to try again."""
    if response.status_code == 429:
        assert "retry-after" in response.headers
    elif response.status_code != 200:
        assert response.status_code in (400, 413), response.text
        assert any(letter.isdigit() for letter in response.json()["error"]["message"])


def head(route: str, length: int | None) -> bytes:
    size = "transfer-encoding: chunked" if length is None else f"content-length: {length}"
    return f"POST {route} HTTP/1.1\r\nhost: localhost\r\n{size}\r\n\r\n".encode()


def encoded(route: str, body: dict[str, Any]) -> bytes:
    content = json.dumps(body).encode()
    return head(route, len(content)) + content


@contextmanager
def having_sent(server: Server, data: bytes) -> Iterator[socket.socket]:
    """A connection with a small window, from which nothing is read yet."""
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(120)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(data)
        yield connection


def cpu_seconds(server: Server) -> float:
    """Of all its threads so far. Linux only."""
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def cost_of(server: Server, route: str = COMPLETIONS, body: Any = SHORT) -> float:
    """The CPU time that the whole server takes while a request that must succeed is under way."""
    before = cpu_seconds(server)
    server.post(route, **body)
    return cpu_seconds(server) - before


def extreme(chance: random.Random, body_limit: int, context: int) -> tuple[str, dict[str, Any]]:
    """A request with a few of its fields at, or just past, a documented limit."""

    def near(limit: int) -> int:
        return chance.choice([limit, limit, limit + 1, limit // 8 + 1])

    def text() -> str:
        length = chance.choice([near(body_limit - 4096), body_limit // 16, context - 200, 20])
        unit = chance.choice([hexadecimal(998), "word ", "a", " ", "<|im_end|>", "1"])
        return unit * (length // len(unit) + 1)

    def nested(depth: int) -> Any:
        return json.loads("[" * depth + "]" * depth)

    def messages() -> list[dict[str, Any]]:
        turn = [user("Q"), {"role": "assistant", "content": "A"}]
        return [*turn * (near(20_000) // chance.choice([2, 20]) - 1), user("Q")]

    array = {"type": "array", "items": {"type": "integer"}, "minItems": near(10_000)}
    extremes: list[Any] = [
        lambda: {"n": near(128)},
        lambda: {"max_tokens": near(context), "ignore_eos": True},
        lambda: {"stream": True},
        lambda: {"stop": [f"{index:04}" + "z" * 1020 for index in range(near(256))]},
        lambda: {"dry_multiplier": 1, "dry_sequence_breakers": ["b" * 1024] * near(256)},
        lambda: {"logit_bias": dict.fromkeys(map(str, range(300)), 1)},
        lambda: {"no_repeat_ngram_size": near(context // 2)},
        lambda: {"padding": nested(near(99))},
        lambda: {"padding": [0] * (body_limit // chance.choice([3, 200]))},
        lambda: chance.choice(
            [
                {"guided_json": array},
                {"guided_json": long_string(1)["guided_json"]},
                {"guided_json": {"enum": [f"{index}" * 20 for index in range(near(4000))]}},
                {"guided_grammar": AMBIGUOUS},
                {"guided_regex": "(a|b)*a(a|b){20}"},
            ]
        ),
    ]
    route = chance.choice([CHAT, CHAT, COMPLETIONS, COMPLETIONS, COUNT, "/tokenize"])
    body: dict[str, Any] = {"max_tokens": 8}
    if route in (COMPLETIONS, "/tokenize"):
        body |= {"prompt": text(), "return_token_strs": chance.random() < 0.5}
        extremes += [lambda: {"echo": True, "logprobs": near(20)}] * 2
        extremes += [lambda: {"prompt": ["ab" * 40] * near(256)}]
    else:
        body["messages"] = chance.choice([lambda: [user(text())], messages])()
    if route == CHAT:
        extremes += [lambda: {"logprobs": True, "top_logprobs": near(20)}]
        choice = chance.choice(["auto", "required"])
        extremes += [lambda: {"tools": tools(near(400), near(99)), "tool_choice": choice}] * 2
    for make in chance.sample(extremes, chance.randint(1, 3)):
        body |= make()
    return route, body
