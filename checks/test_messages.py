"""Anthropic's Messages API, through its SDK."""

import anthropic
import pytest

from support.harness import user
from support.samples import (
    AGENT_CALLS,
    AGENT_TEXT,
    AGENT_THINKING,
    ANTHROPIC_TOOL,
    MESSAGES,
    PLAIN_TEXT,
    asking,
)

REQUEST = {"model": "any-name", "max_tokens": 64, "messages": [user("Hi")]}


def create(server, **fields):
    return server.anthropic.messages.create(**REQUEST | fields)


def stream(server, **fields):
    with server.anthropic.messages.stream(**REQUEST | fields) as events:
        return events.get_final_message()


def count(server, **fields):
    return server.anthropic.messages.count_tokens(model="any-name", **fields).input_tokens


both_ways = pytest.mark.parametrize("ask", [create, stream])


@both_ways
def test_a_real_model_answers_and_usage_matches_the_count(smol, ask):
    prompt = {"system": "Answer briefly.", "messages": [user("What is the capital of Japan?")]}
    message = ask(smol, max_tokens=16, extra_body={"temperature": 0}, **prompt)
    assert "Tokyo" in message.content[0].text
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count(
        smol, **prompt
    )


@both_ways
@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, (PLAIN_TEXT, "end_turn", None, 9)),
        ({"max_tokens": 2}, ("The quick", "max_tokens", None, 2)),
        ({"stop_sequences": ["zzz", "k b"]}, ("The quic", "stop_sequence", "k b", 3)),
    ],
)
def test_how_a_message_ends(plain, ask, fields, ending):
    reply = ask(plain, **fields)
    (block,) = reply.content
    assert (block.text, reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens) == ending


@both_ways
def test_thinking_text_and_parallel_calls(agent, ask):
    reply = ask(agent, tools=[ANTHROPIC_TOOL], thinking={"type": "enabled", "budget_tokens": 1024})
    thinking, text, *calls = reply.content
    assert (thinking.thinking.strip(), text.text.strip()) == (AGENT_THINKING, AGENT_TEXT)
    assert [(call.name, call.input) for call in calls] == AGENT_CALLS
    assert reply.stop_reason == "tool_use"


def test_events_come_in_order_under_their_own_names(agent):
    request = asking(MESSAGES, tools=[ANTHROPIC_TOOL], stream=True)
    lines = agent.http.post(MESSAGES, json=request).text.split("\n")
    names = [line[7:] for line in lines if line.startswith("event: ") and "ping" not in line]
    types = [event["type"] for event in agent.events(MESSAGES, **request)]
    assert names == [name for name in types if name != "ping"]
    blocks = ["content_block_start", "content_block_stop"] * 4
    outline = [name for name in names if name != "content_block_delta"]
    assert outline == ["message_start", *blocks, "message_delta", "message_stop"]


@both_ways
def test_a_call_that_is_cut_short_is_not_reported_as_tool_use(agent, ask):
    assert ask(agent, tools=[ANTHROPIC_TOOL], max_tokens=9).stop_reason == "max_tokens"


@both_ways
def test_omitted_thinking_is_hidden_and_still_reaches_the_next_prompt(agent, ask):
    shown, hidden = (
        ask(agent, max_tokens=5, thinking={"type": "adaptive", "display": display})
        for display in ("summarized", "omitted")
    )
    assert (shown.content[0].thinking.strip(), hidden.content[0].thinking) == (AGENT_THINKING, "")

    def next_prompt(content):
        turns = [user("Hi"), {"role": "assistant", "content": content}, user("Go on")]
        return count(agent, messages=turns)

    assert (
        next_prompt(hidden.content) == next_prompt(shown.content) > next_prompt(shown.content[1:])
    )


def test_a_last_assistant_message_is_continued(smol):
    messages = [user("Count to ten."), {"role": "assistant", "content": "1, 2, 3, 4,"}]
    reply = create(smol, messages=messages, max_tokens=3, extra_body={"temperature": 0})
    assert reply.content[0].text.startswith(" 5")


def test_the_billing_header_does_not_defeat_the_cache(plain):
    def usage(nonce):
        texts = [f"x-anthropic-billing-header: cc_version=2; cch={nonce};", "Be careful. " * 40]
        return create(plain, system=[{"type": "text", "text": text} for text in texts]).usage

    assert usage("aaaaa").input_tokens > 480
    assert usage("bbbbb").cache_read_input_tokens >= 480


def test_models_and_errors_come_in_anthropics_shapes(plain):
    assert [model.id for model in plain.anthropic.models.list()] == ["tiny/plain"]
    with pytest.raises(anthropic.NotFoundError) as refusal:
        plain.anthropic.models.retrieve("other")
    assert refusal.value.body["error"]["type"] == "not_found_error"
    response = plain.http.post(MESSAGES, json={"messages": [user("Hi")]})
    assert response.json()["error"]["message"] == "max_tokens: is required"
