"""Sends a server more than its cache can hold."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

from support.harness import SMOL, Server, serving
from support.samples import CHAT, COMPLETIONS, asking, text_of

CLIENTS = 64


def random_tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(32, 256), k=count)


def assert_a_crowd_gets_what_each_gets_alone(server: Server, prompt: int, reply: int) -> None:
    """Every client has a prompt of its own, so none can share pages."""

    def ask(client: int) -> str:
        request = {"prompt": random_tokens(prompt, client), "max_tokens": reply}
        answer = server.post(COMPLETIONS, temperature=0, ignore_eos=True, **request)
        assert answer["usage"]["completion_tokens"] == reply
        return text_of(COMPLETIONS, answer)

    with ThreadPoolExecutor(CLIENTS) as pool:
        together = list(pool.map(ask, range(CLIENTS)))
    assert len(set(together)) > CLIENTS // 4
    assert together == [ask(client) for client in range(CLIENTS)]
    server.wait_until_idle()


def score_a_long_prompt(server: Server, tokens: int) -> None:
    request = {"prompt": random_tokens(tokens, -1), "max_tokens": 1, "logprobs": 20}
    logprobs = server.post(COMPLETIONS, echo=True, **request)["choices"][0]["logprobs"]
    assert all(value <= 0 for value in logprobs["token_logprobs"][1:tokens])
    assert len(logprobs["tokens"]) >= tokens


def send_large_bodies(server: Server) -> None:
    """Together they are several times what the server sets aside for requests."""
    bodies = [asking(CHAT, "word " * 1_000_000), asking(CHAT, limit=1, padding=[[0]] * 50_000)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        responses = pool.map(lambda body: server.http.post(CHAT, json=body), bodies * 24)
        assert [response.status_code for response in responses] == [400, 200] * 24


def assert_the_ceiling_holds(megabytes: int) -> None:
    """On a real model, with contexts that add up to over three times its cache."""
    with serving(SMOL, "--max-memory", f"{megabytes}MB") as server:
        cache = int(re.findall(r"(\d+) tokens of f16 cache", server.log())[0])
        context = server.http.get("/v1/models").json()["data"][0]["max_model_len"]
        assert_a_crowd_gets_what_each_gets_alone(server, 3 * cache // CLIENTS, reply=16)
        score_a_long_prompt(server, context - 1)
        send_large_bodies(server)
        print(f"cache {cache} tokens, peak {server.peak_memory() / 1e6:.0f} MB")
        assert server.peak_memory() < megabytes * 1e6
