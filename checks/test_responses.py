"""OpenAI's Responses API, through its SDK."""

import json

import pytest

from support.harness import serving, user
from support.samples import (
    AGENT_CALLS,
    AGENT_TEXT,
    AGENT_THINKING,
    PLAIN,
    PLAIN_TEXT,
    RESPONSES,
    RESPONSES_TOOL,
    asking,
)
from support.tiny_models import write_scripted


def create(server, **fields):
    return server.openai.responses.create(model=server.model, **{"input": "Hi"} | fields)


def stream(server, **fields):
    """The last event's response, which must agree with the events before it."""
    with server.openai.responses.stream(model=server.model, **{"input": "Hi"} | fields) as helper:
        events = list(helper)
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{response.status}"
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]

    def deltas(name):
        return "".join(event.delta for event in events if event.type == f"response.{name}.delta")

    assert deltas("output_text") == response.output_text
    calls = [item for item in response.output if item.type == "function_call"]
    assert deltas("function_call_arguments") == "".join(call.arguments for call in calls)
    return response


both_ways = pytest.mark.parametrize("ask", [create, stream])


@both_ways
def test_a_real_model_answers(smol, ask):
    question = {"instructions": "Answer briefly.", "input": "What is the capital of Italy?"}
    assert "Rome" in ask(smol, temperature=0, max_output_tokens=16, **question).output_text


@both_ways
def test_a_response_is_completed_or_cut_short(plain, ask):
    whole, cut = ask(plain), ask(plain, max_output_tokens=2)
    assert (whole.status, whole.output_text, whole.usage.output_tokens) == (
        "completed",
        PLAIN_TEXT,
        9,
    )
    assert (cut.status, cut.output[0].status, cut.output_text) == (
        "incomplete",
        "incomplete",
        "The quick",
    )
    assert cut.incomplete_details.reason == "max_output_tokens"


@both_ways
def test_thinking_text_and_parallel_calls(agent, ask):
    response = ask(
        agent, tools=[RESPONSES_TOOL, {"type": "web_search"}], reasoning={"effort": "low"}
    )
    reasoning, _, *calls = response.output
    assert reasoning.content[0].text.strip() == AGENT_THINKING
    assert response.output_text.strip() == AGENT_TEXT
    assert [(call.name, json.loads(call.arguments)) for call in calls] == AGENT_CALLS


def test_output_can_be_sent_back_as_input(agent):
    first = agent.post(RESPONSES, **asking(RESPONSES, tools=[RESPONSES_TOOL]))
    results = [
        {"type": "function_call_output", "call_id": item["call_id"], "output": "Sunny"}
        for item in first["output"][2:]
    ]
    second = create(agent, input=[user("Hi"), *first["output"], *results], tools=[RESPONSES_TOOL])
    assert second.usage.input_tokens_details.cached_tokens >= first["usage"]["input_tokens"] - 32


@both_ways
def test_logprobs_are_included_on_request(plain, ask):
    response = ask(plain, include=["message.output_text.logprobs"], top_logprobs=2)
    tokens = response.output[0].content[0].logprobs
    assert [len(token.top_logprobs) for token in tokens] == [2] * len(PLAIN)
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == PLAIN_TEXT


def test_a_custom_tool_in_a_namespace_is_called_with_plain_text(tmp_path):
    script = [
        '<tool_call>\n{"name": "files__patch", ',
        '"arguments": {"input": "a\\n+b"}}\n</tool_call>',
    ]
    patch = {"type": "custom", "name": "patch", "description": "Edits a file."}
    tools = [{"type": "namespace", "name": "files", "description": "Files.", "tools": [patch]}]
    with serving(write_scripted(tmp_path, script)) as server:
        for ask in (create, stream):
            (call,) = ask(server, tools=tools).output
            assert call.type == "custom_tool_call"
            assert (call.namespace, call.name, call.input) == ("files", "patch", "a\n+b")
