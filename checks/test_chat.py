"""OpenAI's chat completions, through its SDK."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.harness import SMOL, serving, user
from support.samples import (
    AGENT_CALLS,
    AGENT_TEXT,
    AGENT_THINKING,
    ANTHROPIC_TOOL,
    CHAT,
    CHAT_TOOL,
    MESSAGES,
    PLAIN,
    PLAIN_TEXT,
    RESPONSES,
    RESPONSES_TOOL,
    asking,
    text_of,
)
from support.tiny_models import write_scripted

CAPITAL = [user("What is the capital of France?")]


def create(server, messages=None, **fields):
    messages = messages or [user("Hi")]
    return server.openai.chat.completions.create(model=server.model, messages=messages, **fields)


def stream(server, messages=None, **fields):
    """What the SDK's helper adds up from a stream."""
    fields |= {"messages": messages or [user("Hi")], "stream_options": {"include_usage": True}}
    with server.openai.chat.completions.stream(model=server.model, **fields) as events:
        for _ in events:
            pass
        return events.current_completion_snapshot


both_ways = pytest.mark.parametrize("ask", [create, stream])


def test_a_real_model_answers_and_streams_the_same_text(smol):
    whole, streamed = (ask(smol, CAPITAL, temperature=0, max_tokens=24) for ask in (create, stream))
    assert "Paris" in whole.choices[0].message.content
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.usage.completion_tokens == whole.usage.completion_tokens


def test_a_real_model_streams_on_the_gpu():
    with serving(SMOL, "--max-model-len", "256", "--max-num-seqs", "2", device="gpu") as server:
        messages = [{"role": "system", "content": "Be brief."}, *CAPITAL]
        reply = stream(server, messages, temperature=0, max_tokens=8)
    assert "Paris" in reply.choices[0].message.content


def test_32_clients_at_once_each_get_the_text_and_logprobs_they_get_alone(smol):
    def ask(number):
        messages = [user(f"Count on from {number * 7}.")]
        choice = stream(smol, messages, temperature=0, max_tokens=6, logprobs=True).choices[0]
        return choice.message.content, tuple(token.logprob for token in choice.logprobs.content)

    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(ask, range(32)))
    assert len(set(together)) == 32
    assert together == [ask(number) for number in range(32)]


@both_ways
def test_choices_have_their_own_text_and_share_one_prompt(plain, ask):
    one, three = ask(plain), ask(plain, n=3)
    assert [(choice.index, choice.finish_reason) for choice in three.choices] == [
        (index, "stop") for index in range(3)
    ]
    assert {choice.message.content for choice in three.choices} == {PLAIN_TEXT}
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert three.usage.prompt_tokens == plain.post("/tokenize", prompt=prompt)["count"]
    assert one.usage.completion_tokens == len(PLAIN) + 1
    assert three.usage.completion_tokens == 3 * one.usage.completion_tokens
    assert three.usage.total_tokens == three.usage.prompt_tokens + three.usage.completion_tokens


@both_ways
@pytest.mark.parametrize(
    ("fields", "text", "reason", "tokens"),
    [
        ({"max_tokens": 2}, "The quick", "length", 2),
        ({"max_tokens": 9, "max_completion_tokens": 1}, "The", "length", 1),
        ({"stop": "ck bro"}, "The qui", "stop", 3),
        ({"stop": ["quick brown cat", "ran. And"]}, PLAIN_TEXT, "stop", 9),
        ({"stop": "quick brown", "max_tokens": 2}, "The quick", "length", 2),
        ({"stop": "🦊"}, "The quick brown fox ", "stop", 7),
        (
            {"stop": "ick", "extra_body": {"include_stop_str_in_output": True}},
            "The quick",
            "stop",
            2,
        ),
    ],
)
def test_how_a_reply_ends(plain, ask, fields, text, reason, tokens):
    reply = ask(plain, **fields)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (text, reason)
    assert reply.usage.completion_tokens == tokens


def test_no_chunk_splits_a_character(plain):
    deltas = [chunk.choices[0].delta for chunk in create(plain, stream=True)]
    assert deltas[0].role == "assistant"
    assert "".join(delta.content or "" for delta in deltas) == PLAIN_TEXT
    assert len(deltas) > 6


@both_ways
def test_logprobs_spell_each_token_and_its_bytes(plain, ask):
    tokens = ask(plain, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [bytes(token.bytes) for token in tokens] == [
        piece.encode() if isinstance(piece, str) else piece for piece in PLAIN
    ]
    # The scripted token's logit is 40 above all others.
    for token in tokens:
        top = [entry.logprob for entry in token.top_logprobs]
        assert [token.logprob, *top] == pytest.approx([0, 0, -40, -40], abs=0.01)


@both_ways
def test_thinking_text_and_parallel_calls(agent, ask):
    reply = ask(agent, tools=[CHAT_TOOL])
    message = reply.choices[0].message
    assert reply.choices[0].finish_reason == "tool_calls"
    assert message.reasoning_content.strip() == message.reasoning.strip() == AGENT_THINKING
    assert message.content.strip() == AGENT_TEXT
    functions = [call.function for call in message.tool_calls]
    assert [(call.name, json.loads(call.arguments)) for call in functions] == AGENT_CALLS
    assert len({call.id for call in message.tool_calls}) == 2
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens <= 4


def test_arguments_stream(agent):
    chunks = create(agent, tools=[CHAT_TOOL], stream=True)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert sum(call.index == 0 and bool(call.function.arguments) for call in calls) > 1


def test_parallel_calls_and_tools_can_be_turned_off(agent):
    single = create(agent, tools=[CHAT_TOOL], parallel_tool_calls=False).choices[0]
    assert (len(single.message.tool_calls), single.finish_reason) == (1, "tool_calls")
    none = create(agent, tools=[CHAT_TOOL], tool_choice="none").choices[0]
    assert (none.message.tool_calls, none.finish_reason) == (None, "stop")


@both_ways
def test_thinking_that_is_cut_short_stays_thinking(agent, ask):
    choice = ask(agent, max_tokens=2).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("length", "")
    assert choice.message.reasoning_content.strip() == "They want"


def test_a_thinking_budget_ends_the_thinking(agent):
    message = create(agent, max_tokens=12, extra_body={"thinking_budget": 1}).choices[0].message
    assert "weather" not in getattr(message, "reasoning_content", "")
    assert message.content


def test_a_seed_repeats_a_sample_and_choices_differ(plain):
    def sample(seed):
        reply = create(plain, temperature=50, seed=seed, n=2, max_tokens=16)
        return [choice.message.content for choice in reply.choices]

    assert sample(1) == sample(1)
    assert len({*sample(1), *sample(2)}) == 4


def test_logit_bias_decides_the_token(plain):
    reply = plain.post(CHAT, **asking(CHAT, limit=3, logit_bias={str(ord("x")): 100}))
    assert text_of(CHAT, reply) == "xxx"


def test_models_are_listed_and_an_unknown_one_is_not_found(plain):
    assert [model.id for model in plain.openai.models.list()] == ["tiny/plain"]
    assert plain.openai.models.retrieve("tiny/plain").id == "tiny/plain"
    assert plain.http.get("/v1/models/tiny/plain").json()["max_model_len"] == 32768
    with pytest.raises(openai.NotFoundError) as refusal:
        plain.openai.models.retrieve("other")
    assert refusal.value.code == "model_not_found"


def test_a_call_that_does_not_parse_comes_back_as_text_in_each_api(tmp_path):
    script = ['<tool_call>\n{"name": "weather", "arguments": {"city": "', "x" * 400, '" oops}}']
    tools = {CHAT: CHAT_TOOL, MESSAGES: ANTHROPIC_TOOL, RESPONSES: RESPONSES_TOOL}
    with serving(
        write_scripted(tmp_path, [*script, "\n</tool_call>"]), "--free-tool-calls"
    ) as server:
        for route, tool in tools.items():
            reply = server.post(route, **asking(route, tools=[tool]))
            assert "".join(script) in text_of(route, reply)
            assert not re.search("'(tool_calls|tool_use|function_call)'", str(reply))
