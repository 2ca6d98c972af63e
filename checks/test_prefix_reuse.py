"""Prefix reuse on hybrid, windowed and MLA models, against cold starts.

`KILN_TEMPLATES` may name a folder of real `.jinja` templates; those of Qwen3.5 are tried too.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.crowd import random_tokens
from support.harness import serving, user
from support.random_models import FAMILIES, greedy_chat, write_random
from support.samples import COMPLETIONS
from support.tiny_models import TEMPLATE

# As in Qwen3.5's template, a reply opens with a block that its turn later lacks.
REWRITING = r"""
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\n<think>\n\n</think>\n\n' }}{%- endif %}
"""
TEMPLATES = {"plain": TEMPLATE, "rewriting": REWRITING}
if "KILN_TEMPLATES" in os.environ:
    paths = Path(os.environ["KILN_TEMPLATES"]).glob("Qwen3.5*.jinja")
    TEMPLATES |= {path.stem: path.read_text(encoding="utf-8") for path in paths}

SYSTEM = {"role": "system", "content": "Answer in as few words as the question allows. " * 6}
QUESTION = user("Which of the rivers that I listed yesterday is the longest? " * 4)
FIRST_TURN = [SYSTEM, QUESTION]
# The second turn, another conversation with the same system prompt, and a stranger.
LATER_CHATS = [
    [*FIRST_TURN, {"role": "assistant", "content": "The second."}, user("And the shortest?")],
    [SYSTEM, user("Name a colour.")],
    [user("Nothing here is shared. " * 9)],
]
PAGE = 16
# With no ceiling: under one, the cache would vary with what the process happens to hold.
EIGHT_SEATS = ("--max-num-seqs", "8", "--max-model-len", "2048")


def assert_reuse(first_usage, later_usages):
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in later_usages]
    assert cached[0] >= first_usage["prompt_tokens"] - 64
    assert cached[1] > len(SYSTEM["content"]) - PAGE


def cache_tokens(server):
    return int(re.findall(r"(\d+) tokens of f16 cache", server.log())[0])


def prompts_that_just_fit(server):
    """One for each of `EIGHT_SEATS`. They fit in the cache together, and their replies do not."""
    return [random_tokens(cache_tokens(server) // 8 - 3 * PAGE, seed) for seed in range(8)]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", FAMILIES)
def test_later_turns_and_conversations_reuse_the_prefix(tmp_path, kind, template):
    folder = write_random(tmp_path, kind, template=TEMPLATES[template])
    with serving(folder) as server, ThreadPoolExecutor(len(LATER_CHATS)) as pool:
        _, first_usage = greedy_chat(server, FIRST_TURN, 40)
        warm = list(pool.map(lambda messages: greedy_chat(server, messages, 40), LATER_CHATS))

    assert_reuse(first_usage, [usage for _, usage in warm])
    for messages, (reply, _) in zip(LATER_CHATS, warm, strict=True):
        with serving(folder) as server:
            assert greedy_chat(server, messages, 40)[0] == reply


@pytest.mark.parametrize("kind", FAMILIES)
def test_preemption_changes_no_logprob(tmp_path, kind):
    with serving(write_random(tmp_path, kind), *EIGHT_SEATS, "--threads", "1") as server:
        prompts = prompts_that_just_fit(server)

        def ask(prompt):
            settings = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "max_tokens": 400}
            choices = server.post(COMPLETIONS, prompt=prompt, **settings)["choices"]
            return [choice["logprobs"]["token_logprobs"] for choice in choices]

        together = ask(prompts)
        assert server.metrics()["kiln_preemptions_total"] > 0
        assert together == [ask(prompt)[0] for prompt in prompts]
