"""Metrics, the log, cancellation, the queue, keep-alives, the prefix cache and shutdown."""

import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from support.harness import serving, wait_until
from support.samples import CHAT, COMPLETIONS, MESSAGES, ROUTES, asking, tokens_of

ENDLESS = {"limit": 30_000, "ignore_eos": True}


@contextmanager
def unread(server, route, request):
    """A client that sends a request, reads nothing, and leaves when the block ends."""
    body = json.dumps(request).encode()
    head = f"POST {route} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head.encode() + body)
        yield connection


def wait_for_load(server, sequences):
    def load():
        metrics = server.metrics()
        return metrics["kiln_requests_running"] + metrics["kiln_requests_waiting"]

    wait_until(lambda: load() == sequences, f"{sequences} sequences are in the engine")


def test_metrics_and_the_log_count_a_request_and_never_show_its_text(plain_folder):
    with serving(plain_folder) as server:
        request = asking(CHAT, "A private matter. " * 10)
        server.post(CHAT, **request)
        response = server.http.post(CHAT, json=request)
        server.http.post(CHAT, json=asking(CHAT, temperature="A private matter."))
        wait_until(lambda: server.log().count(CHAT) == 3, "three requests are logged")
        server.wait_until_idle()
        metrics, log = server.metrics(), server.log()

    prompt, cached, output = tokens_of(CHAT, response.json())
    expected = {
        "kiln_prompt_tokens_total": 2 * prompt,
        "kiln_prefix_cache_hit_tokens_total": cached,
        "kiln_generated_tokens_total": 2 * output,
        'kiln_requests_total{status="200"}': 2,
        'kiln_requests_total{status="400"}': 1,
        "kiln_time_to_first_token_seconds_count": 2,
        'kiln_request_duration_seconds_bucket{le="+Inf"}': 2,
    }
    assert {name: metrics[name] for name in expected} == expected
    assert cached > 0 and metrics["kiln_cache_pages_cached"] > 0
    counts = f"prompt_tokens={prompt} cached_tokens={cached} output_tokens={output}"
    assert re.search(f"{counts} .*first_token=.*{response.headers['x-request-id']}", log)
    assert "private" not in log and "fox" not in log


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_work_stops_when_its_client_leaves_and_a_retry_carries_on(plain, route, stream):
    text = f"{route} {stream} " * 20
    before = plain.metrics()["kiln_generated_tokens_total"]

    def generated():
        return plain.metrics()["kiln_generated_tokens_total"] - before

    with unread(plain, route, asking(route, text, stream=stream, **ENDLESS)):
        wait_until(generated, "the reply has begun")
    plain.wait_until_idle()
    assert generated() < ENDLESS["limit"]
    prompt, cached, _ = tokens_of(route, plain.post(route, **asking(route, text)))
    assert cached >= prompt - 32


def test_a_long_prefill_sends_keep_alives_and_is_kept_when_its_client_leaves(smol):
    def prompt(words):
        return asking(COMPLETIONS, list(range(1000, 1000 + words)), limit=1)

    before = smol.metrics()["kiln_steps_total"]
    with smol.http.stream("POST", COMPLETIONS, json=prompt(8000) | {"stream": True}) as response:
        lines = response.iter_lines()
        assert next(lines) == ": keep-alive"
        wait_until(lambda: smol.metrics()["kiln_steps_total"] > before + 1, "a chunk is done")
    smol.wait_until_idle()
    assert tokens_of(COMPLETIONS, smol.post(COMPLETIONS, **prompt(100)))[1] >= 64


def test_anthropics_keep_alive_is_a_ping(smol):
    request = asking(MESSAGES, "word " * 8000, stream=True)
    with smol.http.stream("POST", MESSAGES, json=request) as response:
        events = (line for line in response.iter_lines() if line.startswith("event: "))
        assert [next(events), next(events)] == ["event: message_start", "event: ping"]
    smol.wait_until_idle()


def test_concurrent_requests_share_a_prefix(plain):
    shared = "Shared instructions. " * 100

    def ask(number):
        return tokens_of(CHAT, plain.post(CHAT, **asking(CHAT, f"{shared}{number}")))[1]

    with ThreadPoolExecutor(8) as pool:
        cached = sorted(pool.map(ask, range(8)))
    assert cached[1] >= len(shared) - 32


def test_a_full_queue_answers_429_and_recovers(plain_folder):
    with serving(plain_folder, "--max-num-seqs", "1", "--threads", "1") as server:
        with ExitStack() as clients:
            # Only ever smaller requests get the last of the 257 places.
            load = 0
            for choices in (128, 100, 15, 7, 4, 2, 1):
                clients.enter_context(unread(server, CHAT, asking(CHAT, n=choices, **ENDLESS)))
                wait_for_load(server, load := load + choices)
            for route in (CHAT, MESSAGES):
                response = server.http.post(route, json=asking(route, stream=True))
                assert (response.status_code, response.headers["retry-after"]) == (429, "1")
                assert response.json()["error"]["type"] == "rate_limit_error"
            assert server.is_healthy()
        server.wait_until_idle()
        server.post(CHAT, **asking(CHAT))


def accepts_connections(server):
    try:
        httpx.get(f"{server.url}/health", trust_env=False)
    except httpx.TransportError:
        return False
    return True


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_shutdown_lets_running_requests_finish(plain_folder, stop):
    """The reply outlasts the signal because its request is not yet whole."""
    body = json.dumps(asking(CHAT, stream=True)).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue\r\n"
    with serving(plain_folder) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode())
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
            server.process.send_signal(stop)
            wait_until(lambda: not accepts_connections(server), "the port is closed")
            connection.sendall(body)
            reply = connection.makefile("rb").read()
        assert b" fox" in reply and b"data: [DONE]" in reply
        assert server.process.wait(60) == 0


def test_a_second_signal_stops_at_once(plain_folder):
    with serving(plain_folder) as server, unread(server, CHAT, asking(CHAT, n=128, **ENDLESS)):
        wait_for_load(server, 128)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: not accepts_connections(server), "the port is closed")
        assert server.process.poll() is None
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
