"""`/v1/completions`, `/tokenize` and `/detokenize`."""

import math
from itertools import accumulate

import pytest

from support.samples import COMPLETIONS, PLAIN_TEXT

SENTENCE = "The capital of France is Paris, and the capital of Italy is"


def test_text_or_token_ids_one_or_many(plain):
    ids = [list(b"one"), list(b"three")]
    for prompt, tokens in [("one", 3), (ids[0], 3), (["one", "three"], 8), (ids, 8)]:
        reply = plain.openai.completions.create(model=plain.model, prompt=prompt, n=2, echo=True)
        prompts = ["one", "one", "three", "three"][: len(reply.choices)]
        assert [(choice.index, choice.text) for choice in reply.choices] == [
            (index, text + PLAIN_TEXT) for index, text in enumerate(prompts)
        ]
        assert (reply.usage.prompt_tokens, len(prompts)) == (tokens, 2 if tokens == 3 else 4)
        assert reply.usage.completion_tokens == 9 * len(prompts)


def test_echo_with_logprobs_scores_the_prompt_as_generation_did(smol):
    request = {"temperature": 0, "logprobs": 2}
    generated = smol.post(COMPLETIONS, prompt=SENTENCE, max_tokens=3, **request)["choices"][0]
    assert generated["text"].startswith(" Rome")

    text = SENTENCE + generated["text"]
    reply = smol.post(COMPLETIONS, prompt=text, max_tokens=0, echo=True, **request)
    scored = reply["choices"][0]["logprobs"]
    assert reply["choices"][0]["text"] == "".join(scored["tokens"]) == text
    assert reply["usage"]["completion_tokens"] == 0
    assert scored["token_logprobs"][0] is None and scored["top_logprobs"][0] is None
    assert scored["token_logprobs"][-3:] == generated["logprobs"]["token_logprobs"]
    assert scored["text_offset"] == [0, *accumulate(map(len, scored["tokens"][:-1]))]
    rows = zip(scored["tokens"], scored["token_logprobs"], scored["top_logprobs"], strict=True)
    for token, logprob, top in list(rows)[1:]:
        assert top[token] == logprob
        assert len(top) in (2, 3) and sum(map(math.exp, top.values())) <= 1.0001


def test_a_stream_adds_up_to_the_whole_reply(plain):
    request = {"prompt": ["né", "b"], "echo": True, "logprobs": 1, "stop": "ran"}
    whole = plain.post(COMPLETIONS, **request)
    *chunks, last = plain.events(COMPLETIONS, stream_options={"include_usage": True}, **request)
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    for choice in whole["choices"]:
        parts = [it["choices"][0] for it in chunks if it["choices"][0]["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["stop"]
        for key, values in choice["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][key]] == values


def test_the_default_limit_is_16_tokens(plain):
    reply = plain.post(COMPLETIONS, prompt="a", ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 16


def test_tokenize_and_detokenize_round_trip(smol):
    text = "<|im_start|>Grüße, 世界!"
    reply = smol.post("/tokenize", prompt=text, return_token_strs=True)
    assert (reply["tokens"][0], reply["token_strs"][0]) == (1, "<|im_start|>")
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 8192)
    assert smol.post("/detokenize", tokens=reply["tokens"])["prompt"] == text


@pytest.mark.parametrize("tokens", [[320], [-1], [1.5], "abc", None])
def test_detokenize_refuses_what_is_not_a_token(plain, tokens):
    response = plain.http.post("/detokenize", json={"tokens": tokens})
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith("tokens")
