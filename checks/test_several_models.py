"""One server with several models: which one answers, and when each is loaded and unloaded."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import anthropic
import numpy as np
import openai
import pytest

from support.harness import KILN, SMOL, serving, serving_several, user, wait_until
from support.loads import UNREAD
from support.recordings import RATE, TINY, write_wav
from support.samples import CHAT, COMPLETIONS, MESSAGES, ROUTES, asking, text_of
from support.tiny_models import write_scripted

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
AUDIO = "/v1/audio/transcriptions"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Three models, each of which says its own name."""
    names = ["alpha", "beta", "gamma"]
    return [str(write_scripted(tmp_path_factory.mktemp(name, False), [name])) for name in names]


@pytest.fixture(scope="module")
def room_for_one(tiny):
    """Flags under which any of those fits, and no two do, as its context takes all the room."""
    return ["--threads", "1", "--max-model-len", "32768", "--max-memory", "120MB"]


def says(server, model, route=CHAT):
    return text_of(route, server.post(route, **asking(route, model=model)))


def loads(server):
    pattern = re.compile(r'kiln_model_loads_total\{model="(.*)"\}')
    found = ((pattern.match(name), count) for name, count in server.metrics().items())
    return {Path(match[1]).name: count for match, count in found if match}


@contextmanager
def kept_busy(server, model):
    """The reply is not read, and cannot end because no socket's buffers hold 100 MB of it."""
    request = UNREAD | {"model": model, "max_tokens": 2000, "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=request) as reply:
        assert reply.status_code == 200
        (loaded,) = server.http.get("/models/loaded").json()["models"]
        assert loaded["context_length"] > request["max_tokens"]
        yield


def test_each_route_reaches_the_model_that_it_names(tiny):
    with serving_several(tiny, "--alias", "fast=beta") as server:
        listed = server.openai.models.list().data
        assert [model.id for model in listed] == tiny and server.loaded() == []
        assert listed[1].kiln["aliases"] == ["fast"] and listed[1].max_model_len == 32768
        for route in ROUTES:
            answers = [says(server, name, route) for name in [None, tiny[2], "fast", "Gamma"]]
            assert answers == ["alpha", "gamma", "beta", "gamma"]
        assert says(server, "claude-haiku-4-5", MESSAGES) == "alpha"
        assert server.post(CHAT, **asking(CHAT, model="fast"))["model"] == tiny[1]
        assert loads(server) == {"alpha": 1, "beta": 1, "gamma": 1}
        assert server.http.get("/health").json()["models"] == {"served": 3, "loaded": 3}


def test_a_request_loads_no_path_and_downloads_nothing(tiny):
    with serving_several(tiny[:2]) as server:
        for name in [tiny[2], os.path.relpath(tiny[2]), SMOL]:
            with pytest.raises(openai.NotFoundError, match="is not served here"):
                server.openai.chat.completions.create(model=name, messages=[user("Hi")])
        assert server.loaded() == []
    with serving_several(tiny[:1], "--allow-pull") as server:
        assert server.http.post(CHAT, json=asking(CHAT, model=tiny[2])).status_code == 404
        assert server.post(CHAT, **asking(CHAT, limit=1, model=SMOL))["model"] == SMOL


def test_a_crowd_loads_a_model_once_and_nobody_starves(tiny, room_for_one):
    with serving_several(tiny, *room_for_one) as server, ThreadPoolExecutor(24) as pool:
        assert set(pool.map(lambda _: says(server, "beta"), range(24))) == {"beta"}
        assert loads(server) == {"alpha": 0, "beta": 1, "gamma": 0}
        names = ["alpha", "beta", "gamma"] * 30
        assert list(pool.map(lambda name: says(server, name), names)) == names
        assert len(server.loaded()) == 1
        assert server.metrics()["kiln_generated_tokens_total"] == 2 * (24 + 90)


def test_an_unknown_name_on_messages_causes_no_swap(tiny, room_for_one):
    with serving_several(tiny, *room_for_one) as server:
        assert says(server, "beta") == says(server, "claude-haiku-4-5", MESSAGES) == "beta"
        assert loads(server)["alpha"] == 0


def test_a_stream_is_kept_alive_while_a_busy_model_finishes(tiny, room_for_one):
    with serving_several(tiny, *room_for_one) as server, ThreadPoolExecutor(1) as pool:

        def wrong_request():
            with pytest.raises(anthropic.APIError, match="max_tokens"):
                list(
                    server.anthropic.messages.create(
                        **asking(MESSAGES, limit=-1, model="beta", stream=True)
                    )
                )

        with kept_busy(server, "alpha"):
            refused = pool.submit(wrong_request)
            request = server.http.build_request(
                "POST", CHAT, json=asking(CHAT, model="beta", stream=True)
            )
            lines = server.http.send(request, stream=True).iter_lines()
            assert [next(lines) for _ in range(4)] == [": keep-alive", ""] * 2
            assert server.loaded() == tiny[:1]
        assert '"content":"beta"' in "".join(lines)
        refused.result()


def test_a_model_that_fails_to_load_fails_its_own_requests(tiny, tmp_path):
    broken = write_scripted(tmp_path, ["mended"])
    weights = (broken / "model.safetensors").read_bytes()
    (broken / "model.safetensors").write_bytes(weights[:1000])
    with serving_several([tiny[0], broken]) as server:
        reply = server.http.post(CHAT, json=asking(CHAT, model=str(broken), stream=True))
        error = reply.json()["error"]
        assert (reply.status_code, error["code"]) == (500, "model_load_failed")
        assert "model.safetensors" in error["message"]
        assert says(server, "alpha") == "alpha" and server.is_healthy()
        (broken / "model.safetensors").write_bytes(weights)
        assert says(server, str(broken)) == "mended"


def test_settings_pin_one_model_and_let_another_expire(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_HOME", str(tmp_path))
    (tmp_path / "config.toml").write_text(
        f'keep_alive = "1h"\ndefault_model = "b"\n[models."{tiny[0]}"]\npinned = true\n'
        f'[models."{tiny[1]}"]\naliases = ["b"]\nmax_model_len = 512\ntemperature = 0.25\n'
    )
    with serving_several([], "--keep-alive", "0") as server:
        default = server.openai.models.list().data[0]
        assert (default.id, default.max_model_len) == (tiny[1], 512)
        assert default.kiln["sampling"]["temperature"] == 0.25
        assert says(server, None) == "beta"
        wait_until(lambda: server.loaded() == tiny[:1], "only the pinned model is left")


def test_ps_and_stop(tiny):
    with serving_several(tiny, "--api-key", "secret") as server:
        server.http.headers["x-api-key"] = "secret"
        environment = os.environ | {"KILN_URL": f"{server.url}/v1", "KILN_API_KEY": "secret"}

        def kiln(*words):
            return subprocess.run([KILN, *words], env=environment, capture_output=True, text=True)

        says(server, "beta")
        assert re.search(rf"{tiny[1]} +\d+ MB +32768 +0 +(30m|29m)", kiln("ps").stdout)
        assert kiln("stop", "beta").returncode == 0
        assert json.loads(kiln("ps", "--json").stdout)["models"] == []
        assert "is not served here" in kiln("stop", "delta").stderr
        assert "401" in kiln("ps", "--api-key", "wrong").stderr
    assert "kiln serve" in kiln("ps").stderr


@linux_only
def test_memory_is_flat_after_200_swaps(tiny, room_for_one):
    with serving_several(tiny, *room_for_one) as server:
        resident = []
        for name in ["alpha", "beta"] * 110:
            assert says(server, name) == name
            resident.append(server.memory())
        assert sum(loads(server).values()) == 220
        assert max(resident[-20:]) < max(resident[:20]) + 2e6


@linux_only
def test_real_models_that_do_not_fit_together_answer_as_each_does_alone(tmp_path):
    ceiling, times = 1300, np.arange(3 * RATE) / RATE
    tone = write_wav(tmp_path / "tone.wav", 0.3 * np.sin(2 * np.pi * 220 * times)).read_bytes()

    def ask(server, model, topic):
        if model == TINY:
            form = {"model": "whisper-1", "prompt": topic, "include[]": "logprobs"}
            reply = server.http.post(
                AUDIO, data=form | {"max_completion_tokens": "8"}, files={"file": tone}
            )
            assert reply.status_code == 200, reply.text
            return reply.json()
        settings = {"model": model, "temperature": 0, "logprobs": True}
        return server.post(CHAT, **asking(CHAT, f"Describe {topic}.", 8, **settings))["choices"]

    models, topics, alone = [SMOL, LARGER, TINY], ["clay", "fire", "glaze"], {}
    for model in models:
        with serving(model) as server:
            alone |= {(model, topic): ask(server, model, topic) for topic in topics}
    mixed = [(model, topic) for topic in topics for model in models] * 2
    with (
        serving_several(models, "--max-memory", f"{ceiling}MB") as server,
        ThreadPoolExecutor(5) as pool,
    ):
        together = list(pool.map(lambda request: ask(server, *request), mixed))
        assert together == [alone[request] for request in mixed]
        assert sum(loads(server).values()) > 3 and len(server.loaded()) < 3
        assert server.peak_memory() < ceiling * 1e6
        refusal = server.http.post(CHAT, json=asking(CHAT, model=TINY))
        assert refusal.status_code == 400 and SMOL in refusal.text


def test_a_short_request_waits_for_at_most_two_steps_of_anothers_long_prompt(tiny):
    steps = f'kiln_model_steps_total{{model="{SMOL}"}}'
    long = {"model": SMOL, "prompt": list(range(100, 7100)), "stream": True}
    with serving_several([SMOL, tiny[0]]) as server:
        says(server, "alpha")
        with server.http.stream("POST", COMPLETIONS, json=long):
            wait_until(lambda: server.metrics()[steps] > 0, "the long prompt has begun")
            before = server.metrics()[steps]
            server.post(COMPLETIONS, model="alpha", prompt="a", max_tokens=32, ignore_eos=True)
            after = server.metrics()[steps]
        assert after - before <= 2 and after < 7000 / 512 - 1
