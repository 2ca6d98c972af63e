"""What agents and their libraries send, and what models get slightly wrong, on every API."""

import base64
import json
import re

import openai
import pytest

from support.harness import serving, user, wait_until
from support.samples import (
    AGENT_CALLS,
    CHAT,
    CHAT_ROUTES,
    COMPLETIONS,
    GIF,
    MESSAGES,
    PLAIN,
    PLAIN_TEXT,
    RESPONSES,
    RESPONSES_TOOL,
    WEATHER_SCHEMA,
    asking,
    calls_of,
    offering,
    pieces_of,
    streamed_calls,
    text_of,
    tokens_of,
)
from support.tiny_models import TEMPLATE, write_scripted

PDF = base64.b64encode(b"%PDF-1.7\n").decode()
PIXEL = base64.b64encode(GIF).decode()


def saying(folder, text, *flags, **options):
    model = write_scripted(folder, pieces_of(text), **options)
    return serving(model, "--threads", "1", *flags)


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def prompt_of(server, **body):
    tokens = server.post("/tokenize", **body)["tokens"]
    return server.post("/detokenize", tokens=tokens)["prompt"]


def size(server, route, body):
    return tokens_of(route, server.post(route, **body))[0]


def test_a_call_is_held_to_its_tool_unless_the_flag_frees_it(tmp_path):
    schema = {"type": "object", "properties": {"days": {"enum": [1, 2]}}, "required": ["days"]}
    script = ['<tool_call>\n{"name":', ' "echo",', ' "arguments": {"days":', " 7}}"]
    # At a token that it may not write, this model ends the call as soon as it can.
    ending = {str(ord(byte)): 30 for byte in '}":{'}
    folder = write_scripted(tmp_path, script)
    tools = offering(CHAT, {"weather": schema})
    body = asking(CHAT, limit=200, tools=tools, temperature=0, logit_bias=ending)
    with serving(folder, "--threads", "1") as server:
        body["logit_bias"] |= {str(ord(byte)): -50 for byte in " \t\r\n"}
        held = calls_of(CHAT, server.post(CHAT, **body, parallel_tool_calls=False))
        assert held == [("weather", {"days": 1})]
    with serving(folder, "--threads", "1", "--free-tool-calls") as server:
        assert calls_of(CHAT, server.post(CHAT, **body)) == [("echo", {"days": 7})]


def test_a_bare_call_is_recovered_on_every_api(tmp_path):
    with saying(
        tmp_path, '{"name": "weather", "arguments": {"days": 2, "city": "Oslo"}}'
    ) as server:
        for route in CHAT_ROUTES:
            body = asking(route, tools=offering(route, {"weather": WEATHER_SCHEMA}))
            expected = [("weather", {"city": "Oslo", "days": 2})]
            assert calls_of(route, server.post(route, **body)) == expected
            assert streamed_calls(route, server.events(route, **body)) == expected


def attachments(route):
    if route == MESSAGES:
        source = {"type": "base64", "media_type": "application/pdf", "data": PDF}
        return [
            {"type": "document", "source": source},
            {"type": "image", "source": source | {"media_type": "image/gif", "data": PIXEL}},
        ]
    file, url = (
        {"file_data": f"data:application/pdf;base64,{PDF}"},
        f"data:image/gif;base64,{PIXEL}",
    )
    if route == CHAT:
        return [{"type": "file", "file": file}, {"type": "image_url", "image_url": {"url": url}}]
    return [{"type": "input_file", **file}, {"type": "input_image", "image_url": url}]


def result(route, content):
    if route == MESSAGES:
        return user([{"type": "tool_result", "tool_use_id": "1", "content": content}])
    if route == CHAT:
        return {"role": "tool", "tool_call_id": "1", "content": content}
    return {"type": "function_call_output", "call_id": "1", "output": content}


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_what_the_model_cannot_take_is_a_note_in_history_and_refused_when_new(plain, route):
    def status(*turns):
        body = asking(route) | {"input" if route == RESPONSES else "messages": list(turns)}
        return plain.http.post(route, json=body).status_code

    for part in attachments(route):
        assert status(user([part]), user("Never mind.")) == 200
        assert status(user("Look."), result(route, [part])) == 200
        assert status(user("Look."), user([part])) == 400
    prompt = prompt_of(plain, messages=[user(attachments(CHAT)), user("Well?")])
    assert "[A file was here" in prompt and "[An image was here" in prompt


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_read(plain, encoding):
    data = base64.b64encode("zwei Äpfel\r\nein Ei".encode(encoding)).decode()
    file = {"filename": "list.txt", "file_data": f"data:text/plain;base64,{data}"}
    source = {"type": "base64", "media_type": "text/plain", "data": data}
    parts = {
        CHAT: {"type": "file", "file": file},
        RESPONSES: {"type": "input_file", **file},
        MESSAGES: {"type": "document", "title": "list.txt", "source": source},
    }
    assert "list.txt\nzwei Äpfel\nein Ei" in prompt_of(plain, messages=[user([parts[CHAT]])])
    assert len({size(plain, route, asking(route, [part])) for route, part in parts.items()}) == 1


def test_a_response_is_stored_continued_and_deleted(agent):
    client, asked = agent.openai.responses, {"model": agent.model, "tools": [RESPONSES_TOOL]}
    first = client.create(**asked, input="Weather?", instructions="Not inherited.")
    assert client.retrieve(first.id) == first
    calls = [item for item in first.output if item.type == "function_call"]
    assert len(calls) == len(AGENT_CALLS)
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "Rain"}
        for item in calls
    ]
    written_out = [user("Weather?"), *(item.to_dict() for item in first.output), *results]
    expected = client.input_tokens.count(**asked, input=written_out).input_tokens

    with client.stream(**asked, previous_response_id=first.id, input=results) as stream:
        second = stream.get_final_response()
    assert (second.usage.input_tokens, second.previous_response_id) == (expected, first.id)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    referring = client.create(**asked, input=[user("Weather?"), *references, *results], store=False)
    assert referring.usage.input_tokens == expected
    third = client.create(**asked, previous_response_id=second.id, input="Thanks")
    assert third.usage.input_tokens > expected + second.usage.output_tokens

    client.delete(first.id)
    for gone in (first, referring):
        with pytest.raises(openai.NotFoundError):
            client.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            client.create(**asked, previous_response_id=gone.id, input="And?")
        assert refusal.value.code == "previous_response_not_found"
    with pytest.raises(openai.NotFoundError, match="msg_unknown"):
        client.create(**asked, input=[{"type": "item_reference", "id": "msg_unknown"}])


def test_a_response_has_every_field_of_open_responses(plain):
    required = """id object created_at completed_at status incomplete_details model instructions
        previous_response_id output error tools tool_choice truncation parallel_tool_calls text
        top_p presence_penalty frequency_penalty top_logprobs temperature reasoning usage
        max_output_tokens max_tool_calls store background service_tier metadata safety_identifier
        prompt_cache_key"""
    body = asking(RESPONSES, tools=[{"type": "function", "name": "f"}], text={"verbosity": "low"})
    events = plain.events(RESPONSES, **body)
    for response in (plain.post(RESPONSES, **body), events[0]["response"], events[-1]["response"]):
        assert set(required.split()) <= set(response) and "format" in response["text"]
        assert {"description", "parameters", "strict"} <= set(response["tools"][0])


def test_the_end_of_the_context_truncates_or_stops_as_each_api_says(plain_folder):
    with serving(plain_folder, "--threads", "1", "--max-model-len", "256") as server:
        turns = [user("x" * 200), {"role": "assistant", "content": "Yes."}, user("Short.")]
        body = {"instructions": "Rules.", "input": turns}
        assert server.http.post(RESPONSES, json=body).status_code == 400
        kept = size(server, RESPONSES, body | {"truncation": "auto"})
        assert kept == size(server, RESPONSES, body | {"input": turns[2:]})

        def stop_reason(limit):
            body = asking(MESSAGES, "x" * 200, limit, ignore_eos=True)
            return server.post(MESSAGES, **body)["stop_reason"]

        assert [stop_reason(5), stop_reason(99)] == ["max_tokens", "model_context_window_exceeded"]


PATCH = {"type": "update_file", "path": "a.txt", "diff": "@@\n-a\n+b"}
OUTCOME = {"stdout": "Result", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
FOUND = [{"type": "function", "name": "agenda", "description": "x" * 300}]
# The tool, the model's arguments, the field that they come back in, and the result.
CLIENT_TOOLS = [
    ({"type": "shell"}, {"commands": ["ls"]}, "action", {"output": [OUTCOME]}),
    ({"type": "local_shell"}, {"command": ["ls", "-l"]}, "action", {"output": "Result"}),
    ({"type": "apply_patch"}, PATCH, "operation", {"status": "completed"}),
    ({"type": "tool_search", "execution": "client"}, {"query": "a"}, "arguments", {"tools": FOUND}),
]


@pytest.mark.parametrize(("tool", "arguments", "field", "output"), CLIENT_TOOLS)
def test_a_tool_that_the_client_runs_is_called_in_its_own_form(
    tmp_path, tool, arguments, field, output
):
    kind = tool["type"]
    with saying(tmp_path, call(kind, arguments)) as server:
        client, asked = server.openai.responses, {"model": server.model, "tools": [tool]}
        with client.stream(**asked, input="Go") as stream:
            streamed = stream.get_final_response()
        for response in (streamed, client.create(**asked, input="Go")):
            [item] = response.to_dict()["output"]
            assert item["type"] == f"{kind}_call" and arguments.items() <= item[field].items()
        result_type = "tool_search_output" if "tools" in output else f"{kind}_call_output"
        answer = {"type": result_type, "call_id": item["call_id"], **output}
        second = client.create(**asked, previous_response_id=response.id, input=[answer])
        added = second.usage.input_tokens - response.usage.input_tokens
        assert added > len(call(kind, arguments)) + (300 if "tools" in output else len("Result"))


def test_anthropic_s_client_tools_and_chat_s_custom_ones_are_shown_and_called(tmp_path):
    editing = {"command": "view", "path": "a.txt"}
    with saying(
        tmp_path, call("editor", editing) + "\n" + call("bash", {"command": "ls"})
    ) as server:
        tools = [
            {"type": "bash_20250124", "name": "bash"},
            {"type": "text_editor_20250728", "name": "editor"},
        ]
        reply = server.post(MESSAGES, **asking(MESSAGES, tools=tools))
        assert calls_of(MESSAGES, reply) == [("editor", editing), ("bash", {"command": "ls"})]
    with saying(tmp_path, call("sql", {"input": 'SELECT "a"'})) as server:
        tools = [{"type": "custom", "custom": {"name": "sql", "description": "Runs SQL."}}]
        body = asking(CHAT, tools=tools, model=server.model)
        message = server.openai.chat.completions.create(**body).choices[0].message
        expected = {"name": "sql", "input": 'SELECT "a"'}
        assert message.tool_calls[0].custom.to_dict() == expected
        deltas = [event["choices"][0]["delta"] for event in server.events(CHAT, **body)]
        assert [it["custom"] for delta in deltas for it in delta.get("tool_calls", [])] == [
            expected
        ]
        prompt = prompt_of(server, messages=[user("Go"), message.to_dict()], tools=tools)
        assert "Runs SQL." in prompt and call("sql", {"input": 'SELECT "a"'}) in prompt


def test_only_a_strict_schema_is_refused_and_the_log_names_what_was_left_free(plain):
    schema = {"type": "array", "items": {"type": "string", "format": "path"}, "uniqueItems": True}

    def reply(strict):
        named = {"name": "paths", "schema": schema, "strict": strict}
        shape = {"type": "json_schema", "json_schema": named}
        return plain.http.post(
            CHAT, json=asking(CHAT, limit=1, response_format=shape, enable_thinking=False)
        )

    assert reply(True).status_code == 400 and text_of(CHAT, reply(False).json())[0] == "["
    wait_until(lambda: "of a reply: format, uniqueItems" in plain.log(), "the log names them")


def test_llama_cpp_s_spellings(plain):
    reply = plain.post(CHAT, **asking(CHAT, grammar='root ::= "yes" | "no"', enable_thinking=False))
    assert text_of(CHAT, reply) in ("yes", "no")
    for route in (CHAT, COMPLETIONS):
        reply = plain.post(route, **asking(route, limit=-1, reasoning_budget=-1))
        assert text_of(route, reply) == PLAIN_TEXT


@pytest.mark.parametrize("field", ["compaction", "thread"])
def test_state_that_anthropic_would_keep_is_refused_by_name(plain, field):
    response = plain.http.post(MESSAGES, json=asking(MESSAGES) | {field: {"type": "any"}})
    assert response.status_code == 400 and field in response.text


def test_an_effort_that_the_template_refuses_becomes_its_nearest(tmp_path):
    picky = """{%- if reasoning_effort | default('low') not in ['low', 'xhigh'] %}
        {{- raise_exception('No such effort.') }}{%- endif %}"""
    with serving(write_scripted(tmp_path, PLAIN, template=picky + TEMPLATE)) as server:
        server.post(MESSAGES, **asking(MESSAGES, output_config={"effort": "high"}))
        server.post(RESPONSES, **asking(RESPONSES, reasoning={"effort": "medium"}))


def test_a_token_count_keeps_the_cache_and_the_log_says_what_lost_it(plain):
    def turn(left, second):
        system = [{"type": "text", "text": f"<total_tokens>{left} tokens left</total_tokens>"}]
        messages = [user("Once " * 40), {"role": "assistant", "content": second}, user("?" * 300)]
        response = plain.http.post(
            MESSAGES, json=asking(MESSAGES, system=system, messages=messages)
        )
        request = response.headers["request-id"]
        wait_until(lambda: request in plain.log(), "the request is logged")
        line = next(line for line in plain.log().splitlines() if request in line)
        return tokens_of(MESSAGES, response.json()), line

    turn(900, "Yes")
    (prompt, cached, _), line = turn(80, "Yes")
    assert prompt - cached <= 32 and "cache_miss" not in line
    _, line = turn(70, "Confidential")
    assert "cache_miss=message[1]:assistant" in line and "Confidential" not in plain.log()


def test_the_clock_starts_at_the_first_token_of_a_reply_that_is_withheld(smol):
    # A stop string that nearly matches withholds a reply as a short call does.
    text = "The capital of France is Paris."
    body = asking(CHAT, "What is the capital of France?", stop=text + "!", guided_choice=[text])
    request = smol.http.post(CHAT, json=body)
    request = request.headers["x-request-id"]
    wait_until(lambda: request in smol.log(), "the request is logged")
    line = next(line for line in smol.log().splitlines() if request in line)
    times = dict(re.findall(r"(first_token|total)=([\d.]+)s", line))
    # Several steps of a real model lie between the two, and none would if the text started it.
    assert float(times["total"]) - float(times["first_token"]) > 0.003
