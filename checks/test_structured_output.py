"""Replies that a schema, a pattern or a tool constrains."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from support.harness import serving, user
from support.samples import (
    AGENT_TEXT,
    AGENT_THINKING,
    ANTHROPIC_TOOL,
    CHAT,
    CHAT_ROUTES,
    CHAT_TOOL,
    MESSAGES,
    PLAIN_TEXT,
    RESPONSES,
    RESPONSES_TOOL,
    ROUTES,
    WEATHER,
    WEATHER_SCHEMA,
    asking,
    text_of,
)
from support.tiny_models import write_hybrid

WORD = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": -9, "maximum": 9}


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


# Each has a longest answer, so that a reply is never cut short.
SCHEMAS = [
    WEATHER_SCHEMA,
    record(name=WORD, ok={"type": "boolean"}),
    record(inner=record(n=DIGIT), nothing={"type": "null"}),
    {"enum": ["red", "grün", 7, None, 'a"b']},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, {"const": 3}], "items": False, "minItems": 2},
    {"anyOf": [record(a=DIGIT), record(b=WORD)]},
    {"$defs": {"pair": record(x=DIGIT)}, **record(p={"$ref": "#/$defs/pair"})},
    record(code={"type": "string", "pattern": "^[A-C]{2}-[0-9]{2}$"}),
    record(step={"type": ["integer", "null"], "multipleOf": 5, "minimum": 10, "maximum": 99}),
]


def with_schema(route, schema):
    wanted = {"type": "json_schema", "schema": schema}
    return {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": {"name": "s", **wanted}}},
        MESSAGES: {"output_config": {"format": wanted}},
        RESPONSES: {"text": {"format": {"name": "s", **wanted}}},
    }[route]


def sample_200_replies(server):
    """Free requests run among them, and must say what they say alone."""

    def free():
        return text_of(CHAT, server.post(CHAT, **asking(CHAT, limit=4, temperature=0)))

    def sample(seed):
        route, schema = CHAT_ROUTES[seed % 3], SCHEMAS[seed % len(SCHEMAS)]
        request = asking(route, "Reply in JSON.", 512, seed=seed, **with_schema(route, schema))
        text = text_of(route, server.post(route, temperature=1, enable_thinking=False, **request))
        jsonschema.validate(json.loads(text), schema)
        assert seed % 10 or free() == alone
        return text

    alone = free()
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(sample, range(200)))


def test_200_sampled_replies_of_a_real_model_validate(smol):
    assert len(set(sample_200_replies(smol))) > 60


def test_200_sampled_replies_of_a_random_model_validate(tmp_path):
    with serving(write_hybrid(tmp_path), "--threads", "1") as server:
        assert len(set(sample_200_replies(server))) > 60


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"\d{3}-x"}, r"\d{3}-x"),
        ({"guided_choice": ["yes", "nö"]}, "yes|nö"),
        ({"guided_grammar": 'start: "a" ("b" | "c")'}, "a[bc]"),
        ({"guided_json": '{"const": 12}'}, r"\s*12\s*"),
        ({"structured_outputs": {"regex": "[xy]z"}}, "[xy]z"),
        ({"structured_outputs": {"choice": ["only"]}}, "only"),
    ],
)
def test_other_servers_spellings(plain, route, fields, pattern):
    reply = plain.post(route, **asking(route, enable_thinking=False, **fields))
    assert re.fullmatch(pattern, text_of(route, reply))


def test_json_object(smol):
    question = 'Give JSON like {"a": 1} with the key "b".'
    request = asking(CHAT, question, temperature=0, response_format={"type": "json_object"})
    assert isinstance(json.loads(text_of(CHAT, smol.post(CHAT, **request))), dict)


def test_the_format_begins_after_the_thinking(agent):
    message = agent.post(CHAT, **asking(CHAT, guided_choice=["done"]))["choices"][0]["message"]
    assert (message["reasoning_content"].strip(), message["content"]) == (AGENT_THINKING, "done")


def test_a_forced_call_works_in_each_api_on_a_model_that_knows_no_tools(smol):
    question = [user("What is the weather in Oslo?")]
    chat = smol.openai.chat.completions.create(
        model=smol.model,
        messages=question,
        tools=[CHAT_TOOL],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
    )
    response = smol.openai.responses.create(
        model=smol.model,
        input=question,
        tools=[RESPONSES_TOOL],
        tool_choice={"type": "function", "name": "weather"},
        temperature=0,
    )
    message = smol.anthropic.messages.create(
        model="any",
        max_tokens=200,
        messages=question,
        tools=[ANTHROPIC_TOOL],
        tool_choice={"type": "tool", "name": "weather"},
    )
    assert (chat.choices[0].finish_reason, message.stop_reason) == ("tool_calls", "tool_use")
    calls = [chat.choices[0].message.tool_calls[0].function, response.output[0]]
    for arguments in [*(json.loads(call.arguments) for call in calls), message.content[0].input]:
        jsonschema.validate(arguments, WEATHER_SCHEMA)


def strict_tool(route, schema):
    if route == MESSAGES:
        return {**ANTHROPIC_TOOL, "input_schema": schema, "strict": True}
    function = {**WEATHER, "parameters": schema, "strict": True}
    return {"type": "function", **({"function": function} if route == CHAT else function)}


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_strict_tool_leaves_an_answer_free_and_must_be_enforceable(plain, route):
    reply = plain.post(route, **asking(route, tools=[strict_tool(route, WEATHER_SCHEMA)]))
    assert text_of(route, reply) == PLAIN_TEXT

    unique = record(days={"type": "array", "uniqueItems": True})
    refusal = plain.http.post(route, json=asking(route, tools=[strict_tool(route, unique)]))
    assert refusal.status_code == 400
    assert "uniqueItems" in refusal.json()["error"]["message"]


def test_a_strict_tool_holds_a_call_that_the_model_chose_to_make(agent):
    # The script asks for the weather in other cities.
    schema = record(city={"const": "Lima"})
    request = asking(CHAT, tools=[strict_tool(CHAT, schema)], parallel_tool_calls=False)
    message = agent.post(CHAT, **request)["choices"][0]["message"]
    assert message["content"] == AGENT_TEXT
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Lima"}


def doubling(levels):
    def level(depth):
        return {"allOf": [{"anyOf": [{"$ref": f"#/$defs/d{depth + 1}"}] * 2}] * 2}

    definitions = {f"d{depth}": level(depth) for depth in range(levels)} | {f"d{levels}": WORD}
    return {"$defs": definitions, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        record(next={"$ref": "#"}),
        doubling(40),
        {"type": "array", "minItems": 10**9},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "string", "pattern": "((a{999}){999}){999}"},
        {"enum": list(range(200_000))},
        False,
    ],
    ids=["loop", "endless", "doubling", "long", "empty", "pattern", "wide", "false"],
)
def test_a_bad_schema_gets_an_answer_or_a_400_and_fails_alone(plain, schema):
    response = plain.http.post(CHAT, json=asking(CHAT, limit=8, **with_schema(CHAT, schema)))
    assert response.status_code in (200, 400), response.text
    assert text_of(CHAT, plain.post(CHAT, **asking(CHAT))) == PLAIN_TEXT
