"""No request takes the server past its ceiling, and no client holds up the rest.

Waits are measured in the server's own CPU time, or by what ends first, so load on the machine does
not change them.
"""

import json
import os
import random
import signal
import socket
import string
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.crowd import random_tokens
from support.harness import KILN, SMOL, Server, free_port, serving, user, wait_until
from support.loads import (
    AMBIGUOUS,
    COUNT,
    RIGHT_RECURSIVE,
    SHORT,
    UNREAD,
    assert_answered_or_told_why,
    cost_of,
    cpu_seconds,
    encoded,
    extreme,
    having_sent,
    head,
    hexadecimal,
    long_string,
    together,
    tools,
)
from support.samples import CHAT, COMPLETIONS
from support.tiny_models import TEMPLATE, write_hybrid, write_tokenizer

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="reads the process's use from /proc"
)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_hybrid(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def roomy(hybrid: Path) -> Iterator[Server]:
    with serving(hybrid, "--threads", "1") as server:
        yield server


@contextmanager
def under(megabytes: int, model: str | Path, *flags: str) -> Iterator[Server]:
    with (
        patch.dict(os.environ, KILN_DISK_CACHE="50MB"),
        serving(model, "--max-memory", f"{megabytes}MB", "--threads", "1", *flags) as server,
    ):
        yield server
        print(f"peak {server.peak_memory() / 1e6:.0f} MB of {megabytes}")
        assert server.peak_memory() < megabytes * 1e6


def generated(server: Server) -> float:
    return server.metrics()["kiln_generated_tokens_total"]


def wait_until_at_rest(server: Server) -> None:
    def is_at_rest() -> bool:
        before = cpu_seconds(server)
        time.sleep(0.5)
        return cpu_seconds(server) == before

    wait_until(is_at_rest, "the server is at rest")


def test_a_megabyte_with_no_space_on_a_real_tokenizer():
    with under(500, SMOL) as server:
        messages = [user(hexadecimal(1_000_000))]
        refusal = server.http.post(CHAT, json={"messages": messages}).json()["error"]
        assert refusal["code"] == "context_length_exceeded"
        assert server.post(COUNT, messages=messages)["input_tokens"] > 800_000


def test_words_that_never_repeat_are_not_kept(hybrid):
    letters = random.Random(0)
    with under(100, hybrid) as server:
        for _ in range(40):
            words = ("".join(letters.choices(string.ascii_lowercase, k=250)) for _ in range(300))
            assert server.post(COUNT, messages=[user(" ".join(words))])["input_tokens"] > 75_000


def test_counting_four_megabytes_is_refused_with_the_limit(hybrid):
    with under(200, hybrid) as server:
        response = server.http.post(COUNT, json={"messages": [user(hexadecimal(4_000_000))]})
        assert response.status_code == 413
        assert "the limit is" in response.json()["error"]["message"]


# Under the lower ceiling, replies that wait for a seat hold memory that the seated ones need.
@pytest.mark.parametrize(("megabytes", "seats"), [(200, 8), (100, 8), (100, 24)])
def test_long_strings_under_a_grammar_all_finish(hybrid, megabytes, seats):
    flags = ["--max-num-seqs", str(seats), "--max-model-len", "2048"]
    with under(megabytes, hybrid, *flags) as server:
        for response in together(server, CHAT, [long_string(1000)] * max(16, seats)):
            assert response.status_code == 200, response.text
            assert response.json()["usage"]["completion_tokens"] == 1000


def test_choices_whose_grammars_do_not_fit_together_take_turns(hybrid):
    with under(120, hybrid, "--max-model-len", "2048") as server:
        assert server.post(CHAT, **long_string(8), n=128)["usage"]["completion_tokens"] == 128 * 8


def crowd_with_tools(folder, megabytes, clients, choice, paths):
    # At a token for each byte, the tools' whole text would get every prompt refused as too long.
    names_only = TEMPLATE.replace("tool | tojson", "tool.function.name")
    write_tokenizer(write_hybrid(folder), [], names_only)
    request = {"messages": [user("Go")], "tool_choice": choice, "max_tokens": 20}
    with under(megabytes, folder, "--max-model-len", "4096") as server:
        bodies = [request | {"tools": tools(200, seed, paths)} for seed in range(clients)]
        return together(server, CHAT, bodies)


@pytest.mark.parametrize(("clients", "choice"), [(32, "required"), (100, "auto")])
def test_a_crowd_with_200_large_tools_is_answered_or_told_why(tmp_path, clients, choice):
    for response in crowd_with_tools(tmp_path, 100, clients, choice, 20):
        assert_answered_or_told_why(response)


def test_a_crowd_with_200_small_tools_is_answered(tmp_path):
    for response in crowd_with_tools(tmp_path, 200, 32, "required", 1):
        assert response.status_code == 200, response.text


def test_streams_that_nobody_reads_pause_and_lose_nothing(hybrid):
    request = encoded(COMPLETIONS, UNREAD | {"stream": True})
    with under(100, hybrid) as server, ExitStack() as stack:
        streams = []
        for _ in range(6):
            streams.append(stack.enter_context(having_sent(server, request)))
            assert streams[-1].recv(12) == b"HTTP/1.1 200"
            wait_until_at_rest(server)
        assert generated(server) < 6 * 128 * 400 / 2
        server.post(COMPLETIONS, **SHORT)
        streams[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        with streams[0].makefile("rb") as lines:
            events = iter(lines.readline, b"data: [DONE]\n")
            assert sum(b'"finish_reason":"length"' in line for line in events) == 128


def test_a_stream_that_stays_unread_is_dropped(hybrid):
    request = encoded(COMPLETIONS, UNREAD | {"stream": True})
    with under(100, hybrid) as server, having_sent(server, request) as stream:
        wait_until(lambda: " cancelled " in server.log(), "the stream is dropped", seconds=300)
        server.wait_until_idle()
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        with stream.makefile("rb") as sent:
            assert b"data: [DONE]" not in sent.read()


def test_scoring_a_long_prompt_128_times_is_refused_before_it_is_copied(hybrid):
    request = {"prompt": random_tokens(30_000, 0), "echo": True, "logprobs": 1, "n": 128}
    with under(100, hybrid) as server:
        assert server.http.post(COMPLETIONS, json=request).status_code == 400


def test_a_log_that_nobody_reads(hybrid):
    port = free_port()
    command = [KILN, "serve", str(hybrid), "--device", "cpu", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            server = Server(process, port, Path("/dev/null"))
            wait_until(server.is_healthy, "the server is healthy")
            for _ in range(2500):
                assert server.http.get("/" + "x" * 80, timeout=20).status_code == 404
            server.post(COMPLETIONS, **SHORT)
            process.terminate()
            assert process.wait(20) == 0
        finally:
            process.kill()


@pytest.mark.parametrize("length", [None, 2_000_000])
def test_a_slow_upload_holds_up_no_other(hybrid, length):
    start = b" " * 100_000 if length else b"%x\r\n%s\r\n" % (100_000, b" " * 100_000)
    with under(100, hybrid) as server, having_sent(server, head(CHAT, length) + start) as slow:
        server.post(COMPLETIONS, **SHORT)
        server.post(COMPLETIONS, **SHORT, padding=" " * 500_000)
        slow.setblocking(False)
        with pytest.raises(BlockingIOError):
            slow.recv(1)


def test_a_slow_grammar_slows_only_its_own_reply(roomy):
    neighbour = {"prompt": "Hi", "max_tokens": 50, "ignore_eos": True}
    slow = {"prompt": "1", "guided_grammar": AMBIGUOUS, "max_tokens": 3000, "min_tokens": 3000}
    start = generated(roomy)
    with having_sent(roomy, encoded(COMPLETIONS, slow)):
        wait_until(lambda: generated(roomy) > start + 500, "the masks are slow", 300)
        before = generated(roomy)
        roomy.post(COMPLETIONS, **neighbour)
        # In step with each other, the two would get a token each.
        assert generated(roomy) - before < 50 + 25
    roomy.wait_until_idle()


def test_a_reply_that_outgrows_its_grammar_is_kept(roomy):
    request = {"guided_grammar": RIGHT_RECURSIVE, "max_tokens": 4400, "min_tokens": 4400}
    choice = roomy.post(COMPLETIONS, prompt="List", **request)["choices"][0]
    assert choice["finish_reason"] == "length"
    assert set(choice["text"][1::2]) == {","}
    assert len(choice["text"]) > 1000


def test_slow_image_hosts_hold_up_no_text(sighted):
    arrived, released = threading.Semaphore(0), threading.Event()

    class Slow(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            arrived.release()
            released.wait(60)
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Slow) as host, ThreadPoolExecutor(21) as pool:
        pool.submit(host.serve_forever)
        image = {"type": "image_url", "image_url": f"http://localhost:{host.server_port}/a.png"}
        body = {"messages": [user([image])]}
        try:
            fetches = [pool.submit(sighted.http.post, CHAT, json=body) for _ in range(20)]
            assert all(arrived.acquire(timeout=15) for _ in fetches)
            sighted.post("/tokenize", prompt="Hi")
            assert not any(fetch.done() for fetch in fetches)
        finally:
            released.set()
            host.shutdown()


def test_a_slow_template_stops_when_its_client_leaves(tmp_path):
    looks_back = "{%- for other in messages %}{%- set seen = other.role %}{%- endfor %}\n"
    turn = "{%- for message in messages %}\n"
    write_tokenizer(write_hybrid(tmp_path), [], TEMPLATE.replace(turn, turn + looks_back))
    messages = [user("Q"), {"role": "assistant", "content": "A"}] * 800 + [user("Q")]
    with serving(tmp_path, "--threads", "1", "--max-model-len", "1024") as server:
        once, before = cost_of(server, COUNT, {"messages": messages}), cpu_seconds(server)
        assert server.http.post(CHAT, json={"messages": messages}).status_code == 400
        assert cpu_seconds(server) - before < 2 * once

        before = cpu_seconds(server)
        with having_sent(server, encoded(CHAT, {"messages": messages * 2})):
            wait_until(lambda: cpu_seconds(server) > before + once / 4, "it renders")
        wait_until_at_rest(server)
        assert cpu_seconds(server) - before < 2 * once


def test_one_token_does_not_wait_for_128_choices(roomy):
    many = {"prompt": "a", "n": 128, "max_tokens": 3000, "ignore_eos": True}
    with having_sent(roomy, encoded(COMPLETIONS, many)):
        wait_until(lambda: roomy.metrics()["kiln_requests_running"] == 32, "the seats are full")
        before = generated(roomy)
        roomy.post(COMPLETIONS, **SHORT)
        assert generated(roomy) - before < 32 * 1000
    roomy.wait_until_idle()


def test_half_a_header_does_not_hold_up_a_stop(hybrid):
    with serving(hybrid) as server, having_sent(server, b"POST /v1/completions HTTP/1.1\r\nho"):
        server.post(COMPLETIONS, **SHORT)
        server.process.terminate()
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_half_closes_gets_its_answer(roomy, stream):
    request = {"prompt": "a", "max_tokens": 300, "ignore_eos": True, "stream": stream}
    with having_sent(roomy, encoded(COMPLETIONS, request)) as connection:
        connection.shutdown(socket.SHUT_WR)
        answer = b"".join(iter(lambda: connection.recv(65536), b""))
    assert answer.startswith(b"HTTP/1.1 200 OK\r\n")
    assert b'"finish_reason":"length"' in answer


def test_a_pause_of_the_process_is_not_held_against_an_upload(roomy):
    request = encoded(COMPLETIONS, SHORT)
    with having_sent(roomy, request[:-9]) as connection:
        roomy.post(COMPLETIONS, **SHORT)
        roomy.process.send_signal(signal.SIGSTOP)
        time.sleep(16)
        roomy.process.send_signal(signal.SIGCONT)
        roomy.post(COMPLETIONS, **SHORT)
        connection.sendall(request[-9:])
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_finite_weights_that_overflow_fail_their_request(tmp_path, device):
    weights = load_file(write_hybrid(tmp_path) / "model.safetensors")
    weights["model.embedding_norm.weight"] = np.full(64, 3e38, np.float32)
    save_file(weights, tmp_path / "model.safetensors")
    with serving(tmp_path, "--max-model-len", "256", device=device) as server:
        response = server.http.post(COMPLETIONS, json=SHORT | {"temperature": 0})
        assert response.status_code == 500
        assert "not finite" in response.json()["error"]["message"]
        assert server.is_healthy()


@pytest.mark.parametrize("seed", range(2))
def test_requests_from_the_extremes_of_every_limit(hybrid, seed):
    """Three at a time, each for at most a second, with short requests beside them."""
    chance, context = random.Random(seed), 2048
    with under(120, hybrid, "--max-model-len", str(context)) as server:

        def send(request: tuple[str, dict[str, Any]]) -> int:
            content = json.dumps(request[1])
            deadline = time.monotonic() + 1
            attempt = server.http.stream("POST", request[0], content=content, timeout=1)
            with suppress(httpx.TimeoutException), attempt as response:
                assert response.status_code in (200, 400, 413, 429), response.read()
                any(time.monotonic() > deadline for _ in response.iter_bytes())
                return response.status_code
            return 200

        statuses, longest = [], 0.0
        with ThreadPoolExecutor(3) as pool:
            for _ in range(30):
                requests = [extreme(chance, 2_500_000, context) for _ in range(3)]
                sent = [pool.submit(send, request) for request in requests]
                while not all(it.done() for it in sent):
                    longest = max(longest, cost_of(server))
                    time.sleep(0.05)
                statuses += [it.result() for it in sent]
        print(f"a short request took at most {longest:.2f} s of CPU time;", sorted(statuses))
        assert longest < 1
        assert statuses.count(200) > len(statuses) / 5


def test_ten_times_the_input_costs_about_ten_times_as_much(plain_folder):
    """The bound leaves a factor of two for caches and the clock's grain; a square would be 100."""

    def reply(size: int) -> dict[str, Any]:
        return {"prompt": "a", "max_tokens": 100 * size, "ignore_eos": True, "stop": ["zz"]}

    turn = [user("A question"), {"role": "assistant", "content": "An answer"}]
    kinds: dict[str, tuple[str, Any]] = {
        "messages": (COUNT, lambda size: {"messages": turn * 400 * size + turn[:1]}),
        "tools": ("/tokenize", lambda size: {"messages": turn[:1], "tools": tools(100 * size)}),
        "one line": (COUNT, lambda size: {"messages": [user("a" * 100_000 * size)]}),
        "reply": (COMPLETIONS, reply),
    }
    for kind, (route, make) in kinds.items():
        with serving(plain_folder, "--threads", "1") as server:
            server.post(COMPLETIONS, **SHORT)
            idle, costs = server.peak_memory(), []
            for size in (1, 10):
                costs.append((cost_of(server, route, make(size)), server.peak_memory() - idle))
            (seconds, memory), (more_seconds, more_memory) = costs
            print(kind, costs)
            assert more_seconds < 20 * max(seconds, 0.02), kind
            assert more_memory < 11 * max(memory, 1e6), kind
