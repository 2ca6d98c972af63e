"""Speculation changes how many steps a reply takes, and none of its tokens or logprobs."""

import subprocess

import pytest

from support.harness import KILN, SMOL, serving, user
from support.random_models import FAMILIES, greedy_chat, write_random
from support.samples import COMPLETIONS
from support.speculation_tasks import TASKS


def replies(model, drafter, prompts, tokens, *flags):
    """The replies, and the counts of accepted and drafted tokens and of steps."""
    with serving(model, "--speculate", str(drafter), *flags) as server:
        choices = [greedy_chat(server, [user(prompt)], tokens)[0] for prompt in prompts]
        metrics = server.metrics()
    counts = ["draft_tokens_accepted", "draft_tokens", "steps"]
    return choices, *(metrics[f"kiln_{name}_total"] for name in counts)


@pytest.mark.parametrize("kind", FAMILIES)
def test_drafts_that_are_right_mixed_or_wrong_change_nothing(tmp_path, kind):
    model, prompts = write_random(tmp_path / "model", kind), ["Count to ten.", "Why is that? " * 9]
    plain, _, drafted, _ = replies(model, "off", prompts, 150)
    assert drafted == 0
    shares = []
    for noise in (0, 0.03, 100):
        drafter = write_random(tmp_path / f"draft-{noise}", kind, noise)
        choices, accepted, drafted, _ = replies(model, drafter, prompts, 150, "--draft-length", "3")
        assert choices == plain
        shares.append(accepted / drafted)
    assert shares[0] == 1 > shares[1] > 0.2 > shares[2]
    assert replies(model, "ngram", prompts, 150)[0] == plain


def test_the_gpu_agrees_with_plain_scoring_after_drafts_and_a_cache_hit(tmp_path):
    model, prompt = write_random(tmp_path, "hybrid"), "Tell me a long story about two letters. " * 2
    # Two letters, one of them favoured, give a lookup both hits and misses.
    settings = {"logit_bias": {ord("a"): 100, ord("b"): 98}, "max_tokens": 80, "logprobs": 0}
    flags = ["--speculate", "ngram", "--max-model-len", "256", "--max-num-seqs", "2"]
    flags += ["--draft-length", "3"]
    with serving(model, *flags, device="gpu") as server:
        answers = [server.post(COMPLETIONS, prompt=prompt, seed=s, **settings) for s in (1, 2)]
        metrics = server.metrics()
    assert 0 < metrics["kiln_draft_tokens_accepted_total"] < metrics["kiln_draft_tokens_total"]
    assert metrics["kiln_prefix_cache_hit_tokens_total"] >= len(prompt) - 16

    with serving(model, "--speculate", "off", device="reference") as server:
        for reply in (answer["choices"][0] for answer in answers):
            scoring = {"prompt": prompt + reply["text"], "echo": True, "max_tokens": 0}
            scores = server.post(COMPLETIONS, logprobs=0, **scoring)["choices"][0]["logprobs"]
            expected = pytest.approx(scores["token_logprobs"][-80:], abs=0.05)
            assert reply["logprobs"]["token_logprobs"] == expected


def test_a_lookup_copies_a_passage_in_few_steps_on_a_real_model():
    prompts = list(TASKS.values())
    plain, _, _, plain_steps = replies(SMOL, "off", prompts, 100)
    choices, accepted, drafted, steps = replies(SMOL, "ngram", prompts, 100)
    assert choices == plain
    assert 0 < accepted < drafted
    assert steps < 0.7 * plain_steps


def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path):
    command = [KILN, "run", SMOL, "Hello", "--speculate", write_random(tmp_path, "hybrid")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "vocabulary" in result.stderr
