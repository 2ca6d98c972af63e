"""Prefix reuse and preemption on a GPU, where results agree with a cold start within rounding."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from parity import assert_close
from support.harness import serving
from support.random_models import FAMILIES, greedy_chat, write_random
from support.samples import COMPLETIONS
from test_prefix_reuse import (
    EIGHT_SEATS,
    FIRST_TURN,
    LATER_CHATS,
    TEMPLATES,
    assert_reuse,
    prompts_that_just_fit,
)

SMALL = ("--max-model-len", "1024", "--max-num-seqs", "4")


def until_they_part(warm, cold):
    """The logprobs of two greedy replies, through the near tie at which they may part."""
    pairs = []
    for left, right in zip(warm["logprobs"]["content"], cold["logprobs"]["content"], strict=True):
        pairs.append((left["logprob"], right["logprob"]))
        if left["bytes"] != right["bytes"]:
            break
    return pairs


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", FAMILIES)
def test_later_turns_and_conversations_reuse_the_prefix(tmp_path, kind, template):
    folder = write_random(tmp_path, kind, template=TEMPLATES[template])
    with serving(folder, *SMALL, device="gpu") as server, ThreadPoolExecutor(3) as pool:
        _, first_usage = greedy_chat(server, FIRST_TURN, 40)
        warm = list(pool.map(lambda messages: greedy_chat(server, messages, 40), LATER_CHATS))
    assert_reuse(first_usage, [usage for _, usage in warm])

    pairs = []
    for messages, (reply, _) in zip(LATER_CHATS, warm, strict=True):
        with serving(folder, *SMALL, device="gpu") as server:
            pairs += until_they_part(reply, greedy_chat(server, messages, 40)[0])
    assert len(pairs) > 40
    assert_close("warm against cold", *zip(*pairs, strict=True), "gpu")


@pytest.mark.parametrize("kind", FAMILIES)
def test_preempted_replies_are_scored_alike_afresh(tmp_path, kind):
    folder, reply_tokens = write_random(tmp_path, kind), 200
    # Only bytes of ASCII, so that a token's spelling gives its id back.
    ascii_only = dict.fromkeys(range(ord("a"), ord("z")), 100)
    with serving(folder, *EIGHT_SEATS, device="gpu") as server:
        prompts = prompts_that_just_fit(server)
        settings = {"logit_bias": ascii_only, "logprobs": 0, "max_tokens": reply_tokens, "seed": 1}
        replies = server.post(COMPLETIONS, prompt=prompts, **settings)["choices"]
        assert server.metrics()["kiln_preemptions_total"] > 0

        for prompt, reply in zip(prompts, replies, strict=True):
            tokens = prompt + [ord(letter) for letter in reply["logprobs"]["tokens"]]
            scoring = {"prompt": tokens, "echo": True, "max_tokens": 0, "logprobs": 0}
            scores = server.post(COMPLETIONS, **scoring)["choices"][0]["logprobs"]
            found = reply["logprobs"]["token_logprobs"]
            assert_close("preempted", found, scores["token_logprobs"][-reply_tokens:], "gpu")
