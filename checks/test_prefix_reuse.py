"""Prefix reuse on hybrid, windowed and MLA models, against cold starts.

`KILN_TEMPLATES` may name a folder of real `.jinja` templates; those of Qwen3.5 are tried too.
"""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from crowd import random_tokens
from harness import KILN, serving, user
from random_models import FAMILIES, greedy_chat, write_random
from samples import COMPLETIONS
from tiny_models import TEMPLATE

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
PAGE = 16


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


@contextmanager
def serving_tightly(folder, sequences):
    """Under about the lowest ceiling at which that many requests run at once."""
    flags = ["--max-num-seqs", str(sequences), "--threads", "1", "--max-memory"]
    refusal = subprocess.run(
        [KILN, "serve", folder, "--device", "cpu", "--port", "0", *flags, "1MB"],
        capture_output=True,
        text=True,
        check=False,
    )
    least = int(re.findall(r"needs (\d+) MB", refusal.stderr)[0])
    for megabytes in range(least + 4, 2 * least, 2):
        with serving(folder, *flags, f"{megabytes}MB") as server:
            if f"{sequences} sequences" in server.log():
                yield server
                return


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", FAMILIES)
def test_later_turns_and_conversations_reuse_the_prefix(tmp_path, kind, template):
    folder = write_random(tmp_path, kind, template=TEMPLATES[template])
    answer = {"role": "assistant", "content": "The second."}
    second_turn = [SYSTEM, QUESTION, answer, user("And the shortest?")]
    other_chat = [SYSTEM, user("Name a colour.")]
    stranger = [user("Nothing here is shared. " * 9)]
    batch = [second_turn, other_chat, stranger]
    with serving(folder) as server, ThreadPoolExecutor(len(batch)) as pool:
        _, first_usage = greedy_chat(server, [SYSTEM, QUESTION], 40)
        warm = list(pool.map(lambda messages: greedy_chat(server, messages, 40), batch))

    assert cached(warm[0][1]) >= first_usage["prompt_tokens"] - 64
    assert cached(warm[1][1]) > len(SYSTEM["content"]) - PAGE
    for messages, (reply, _) in zip(batch, warm, strict=True):
        with serving(folder) as server:
            assert greedy_chat(server, messages, 40)[0] == reply


@pytest.mark.parametrize("kind", FAMILIES)
def test_preemption_changes_no_logprob(tmp_path, kind):
    with serving_tightly(write_random(tmp_path, kind), sequences=8) as server:
        cache = int(re.findall(r"(\d+) tokens of f16 cache", server.log())[0])
        # Eight prompts fit, and then their replies do not.
        prompts = [random_tokens(cache // 8 - 3 * PAGE, seed) for seed in range(8)]

        def ask(prompt):
            settings = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "max_tokens": 200}
            choices = server.post(COMPLETIONS, prompt=prompt, **settings)["choices"]
            return [choice["logprobs"]["token_logprobs"] for choice in choices]

        together = ask(prompts)
        assert server.metrics()["kiln_preemptions_total"] > 0
        assert together == [ask(prompt)[0] for prompt in prompts]
