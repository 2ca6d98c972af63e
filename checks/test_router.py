"""Two servers behind the SMG router, started as `docs/several-machines.md` says."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.harness import free_port, running, serving, user, wait_until
from support.samples import CHAT, CHAT_ROUTES, PLAIN_TEXT, asking, text_of, tokens_of


@pytest.fixture
def cluster(plain_folder, monkeypatch):
    smg = shutil.which("smg", path=os.pathsep.join([f"{sys.prefix}/bin", *os.get_exec_path()]))
    assert smg, "install checks/requirements.txt"
    # Or the router would look for the model's tokenizer on the hub.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    flags = ("--served-model-name", "tiny", "--threads", "1")
    with serving(plain_folder, *flags) as first, serving(plain_folder, *flags) as second:
        command = [smg, "launch", "--policy", "cache_aware", "--balance-abs-threshold", "4"]
        command += ["--worker-urls", first.url, second.url, "--host", "127.0.0.1"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        with running(command) as router:

            def has_both():
                workers = router.http.get("/workers").json()["workers"]
                return sum(worker["is_healthy"] for worker in workers) == 2

            wait_until(has_both, "the router has both servers")
            yield router, [first, second]


def converse(router, topic):
    """Returns the second turn's cached tokens as a share of the first turn's prompt."""
    messages = [user(f"{topic} " * 60)]
    first = router.post(CHAT, model="tiny", messages=messages)
    messages += [{"role": "assistant", "content": text_of(CHAT, first)}, user("Go on.")]
    second = router.post(CHAT, model="tiny", messages=messages)
    assert text_of(CHAT, second) == PLAIN_TEXT
    return tokens_of(CHAT, second)[1] / tokens_of(CHAT, first)[0]


def test_work_is_shared_turns_hit_the_cache_and_a_server_may_stop(cluster):
    router, servers = cluster
    with ThreadPoolExecutor(3) as pool:
        topics = [letter * 7 for letter in "abcdefghijklmnopqrstuvwx"]
        shares = list(pool.map(lambda topic: converse(router, topic), topics))
    assert min(shares) > 0.9
    assert all(server.metrics()["kiln_generated_tokens_total"] > 0 for server in servers)

    servers[0].stop()
    for topic in topics[:8]:
        converse(router, topic)


def test_each_api_passes_through_whole_and_streamed(cluster):
    router, _ = cluster
    for route in CHAT_ROUTES:
        request = asking(route, model="tiny")
        assert text_of(route, router.post(route, **request)) == PLAIN_TEXT
        assert " fox" in str(router.events(route, **request))
