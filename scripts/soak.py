#!/usr/bin/env python3
"""Soaks `kiln serve` in mixed requests, cancellations and bad input.

    KILN_BIN=target/release/kiln scripts/soak.py [--minutes 10] [--model MODEL] [-- SERVE FLAGS]

A tiny hybrid with random weights is served beside the model, and the costly loads go to both. It
passes if no good request failed, every bad one got a 4xx, memory stayed flat and under the ceiling,
and every page ended free or cached. It needs checks/requirements.txt.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from support import loads
from support.harness import SMOL, Server, serving_several, user
from support.samples import CHAT, CHAT_TOOL, COMPLETIONS, ROUTES, asking, text_of, tokens_of
from support.tiny_models import write_hybrid

WORDS = ["clay", "fire", "glaze", "wheel", "ash", "river", "stone", "naïve", "窯", "🔥", "42"]
# Small enough that the cache fills, and requests wait and evict.
DEFAULT_FLAGS = ["--max-memory", "600MB", "--max-model-len", "2048", "--disk-cache", "1GB"]
ALLOWED_GROWTH = 0.02
BAD_BODIES = [b"{", b"[" * 100_000, b"\xff\xfe", b'{"messages": 1e999}']
BAD_FIELDS: list[dict[str, Any]] = [
    {"temperature": -1},
    {"n": 10**9},
    {"logit_bias": {"99999999": 1}},
    {"guided_regex": "("},
    {"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}},
]
SAMPLERS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_k": 40, "top_p": 0.9},
    {"dry_multiplier": 0.8, "repetition_penalty": 1.1, "min_p": 0.05},
    {"mirostat_mode": 2, "stop": ["e t"]},
]


class Client:
    """One simulated user. Each action raises if the server misbehaves."""

    def __init__(self, server: Server, seed: int) -> None:
        self.server, self.random = server, random.Random(seed)

    def request(self, route: str, **fields: Any) -> dict[str, Any]:
        opening = f"Topic {self.random.randrange(4)}. " * 8
        words = self.random.choices(WORDS, k=self.random.choice([2, 10, 40, 150]))
        fields = {"limit": self.random.randint(1, 48), **self.random.choice(SAMPLERS), **fields}
        return asking(route, opening + " ".join(words), **fields)

    def whole(self, route: str) -> None:
        assert tokens_of(route, self.server.post(route, **self.request(route)))[2] > 0

    def streamed(self, route: str) -> None:
        last = self.server.events(route, **self.request(route))[-1]
        endings = ("message_stop", "response.completed", "response.incomplete")
        assert last.get("type") in endings or last["choices"][0]["finish_reason"], last

    def constrained(self, route: str) -> None:
        numbers = self.random.sample(range(1000), 3)
        request = self.request(route, limit=64, guided_json={"enum": numbers}, stop=None)
        reply = self.server.post(route, enable_thinking=False, **request)
        assert json.loads(text_of(route, reply)) in numbers

    def tool_call(self, _: str) -> None:
        self.server.post(CHAT, **self.request(CHAT, tools=[CHAT_TOOL], tool_choice="required"))

    def scored(self, _: str) -> None:
        reply = self.server.post(
            COMPLETIONS, **self.request(COMPLETIONS, echo=True, logprobs=5, n=2)
        )
        assert all(choice["logprobs"]["tokens"] for choice in reply["choices"])

    def cancelled(self, route: str) -> None:
        request = self.request(route, limit=500, ignore_eos=True, stream=self.random.random() < 0.5)
        patience = self.random.uniform(0.01, 2)
        deadline = time.monotonic() + patience
        attempt = self.server.http.stream("POST", route, json=request, timeout=patience)
        with suppress(httpx.TimeoutException), attempt as response:
            assert response.status_code == 200
            for _ in response.iter_bytes():
                if time.monotonic() > deadline:
                    break

    def bad(self, route: str) -> None:
        requests = [self.request(route, **fields) for fields in BAD_FIELDS]
        requests.append(asking(route, "long " * 400_000))
        body = self.random.choice(BAD_BODIES + [json.dumps(it).encode() for it in requests])
        assert self.server.http.post(route, content=body).is_client_error, body[-100:]

    def any_model(self) -> dict[str, str]:
        models = self.server.http.get("/v1/models").json()["data"]
        return {"model": self.random.choice(models)["id"]}

    def costly(self, _: str) -> None:
        """Its client leaves after a while, since a real model would take minutes over some."""
        unbroken = {"messages": [user(loads.hexadecimal(self.random.choice([10**6, 4 * 10**6])))]}
        choice = self.random.choice(["auto", "required"])
        route, body = self.random.choice(
            [
                (self.random.choice([CHAT, loads.COUNT]), unbroken),
                (CHAT, loads.long_string(1000)),
                (CHAT, asking(CHAT, limit=20, tools=loads.tools(200), tool_choice=choice)),
                (COMPLETIONS, {"prompt": [65] * 2000, "echo": True, "logprobs": 20, "n": 128}),
                (COMPLETIONS, {"prompt": "1", "guided_grammar": loads.AMBIGUOUS, "min_tokens": 16}),
            ]
        )
        with suppress(httpx.TimeoutException):
            response = self.server.http.post(route, json=body | self.any_model(), timeout=5)
            loads.assert_answered_or_told_why(response)

    def stalled(self, _: str) -> None:
        unread = loads.encoded(COMPLETIONS, loads.UNREAD | {"stream": True} | self.any_model())
        upload = loads.head(CHAT, None) + b"%x\r\n" % 10**6 + b" " * 100_000
        with loads.having_sent(self.server, self.random.choice([unread, upload, upload[:20]])):
            time.sleep(self.random.uniform(0.5, 3))

    def run(self, deadline: float) -> Counter[str]:
        actions = [self.whole, self.streamed, self.constrained, self.tool_call, self.scored]
        actions += [self.cancelled, self.bad, self.costly, self.stalled]
        tally: Counter[str] = Counter()
        while time.monotonic() < deadline:
            (action,) = self.random.choices(actions, weights=[3, 3, 2, 1, 1, 3, 3, 3, 0.5])
            try:
                action(self.random.choice(ROUTES))
                tally[action.__name__] += 1
            except (AssertionError, LookupError, ValueError, httpx.HTTPError) as failure:
                print(f"{action.__name__} failed: {failure!r}", file=sys.stderr)
                tally["failed"] += 1
        return tally


def resident_megabytes(server: Server) -> float:
    command = ["ps", "-o", "rss=", "-p", str(server.process.pid)]
    return int(subprocess.check_output(command)) * 1024 / 1e6


def soak(server: Server, minutes: float, clients: int) -> list[str]:
    """Returns what went wrong."""
    deadline, memory = time.monotonic() + 60 * minutes, []
    with ThreadPoolExecutor(clients) as pool:
        runs = [pool.submit(Client(server, seed).run, deadline) for seed in range(clients)]
        while time.monotonic() < deadline:
            memory.append(resident_megabytes(server))
            time.sleep(1)
        tally = sum((run.result() for run in runs), Counter[str]())
    server.wait_until_idle()
    metrics = server.metrics()

    # The first quarter is the warm-up, in which the cache's pages are first touched.
    size = len(memory) // 4
    quarters = [statistics.median(memory[at * size : (at + 1) * size]) for at in range(4)]
    print("requests:", ", ".join(f"{count} {name}" for name, count in tally.most_common()))
    print("resident MB, by quarter:", ", ".join(f"{quarter:.1f}" for quarter in quarters))
    peak = server.peak_memory() if sys.platform == "linux" else max(memory) * 1e6
    print(f"peak MB: {peak / 1e6:.1f} of {metrics['kiln_memory_ceiling_bytes'] / 1e6:.0f}")
    for name in ["cache_pages", "cache_pages_cached", "cache_pages_used", "preemptions_total"]:
        print(f"{name}: {metrics[f'kiln_{name}']:.0f}")
    faults = {
        "requests failed": tally["failed"] > 0,
        "it passed its ceiling": peak > metrics["kiln_memory_ceiling_bytes"],
        "memory grew": quarters[3] > quarters[1] * (1 + ALLOWED_GROWTH),
        "the cache leaked": metrics["kiln_cache_pages_used"] + metrics["kiln_cache_slots_used"] > 0,
        "the server is unhealthy": not server.is_healthy(),
    }
    return [fault for fault, happened in faults.items() if happened]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("flags", nargs="*", default=DEFAULT_FLAGS, help="for kiln serve")
    options = parser.parse_args()
    if options.minutes < 0.1:
        parser.error("--minutes must be at least 0.1")
    with tempfile.TemporaryDirectory() as home:
        os.environ["KILN_HOME"] = home
        models = [options.model, write_hybrid(Path(home))]
        with serving_several(models, *options.flags, device=options.device) as server:
            faults = soak(server, options.minutes, options.clients)
    if faults:
        sys.exit(f"FAILED: {', '.join(faults)}")
    print("passed")


if __name__ == "__main__":
    main()
