"""What the scripted models say, and requests that several checks send."""

import json
from typing import Any

from support.harness import user

# The emoji is spread over three tokens.
PLAIN: list[str | bytes] = [
    "The",
    " quick",
    " brown",
    " fox",
    b" \xf0\x9f",
    b"\xa6",
    b"\x8a",
    " ran.",
]
PLAIN_TEXT = "The quick brown fox 🦊 ran."

AGENT: list[str | bytes] = [
    "<think>",
    "\nThey want",
    " the weather.\n",
    "</think>",
    "\n\nLet me",
    " look.\n<tool",
    '_call>\n{"name": "wea',
    'ther", "arguments": {"city"',
    ': "Zürich",',
    ' "days": 2}}\n</tool_call>',
    '\n<tool_call>\n{"name": "weather",',
    ' "arguments": {"city": "Oslo"}}',
    "\n</tool_call>",
]
AGENT_THINKING = "They want the weather."
AGENT_TEXT = "Let me look."
AGENT_CALLS = [("weather", {"city": "Zürich", "days": 2}), ("weather", {"city": "Oslo"})]

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "A forecast."}
CHAT_TOOL = {"type": "function", "function": {**WEATHER, "parameters": WEATHER_SCHEMA}}
RESPONSES_TOOL = {"type": "function", **WEATHER, "parameters": WEATHER_SCHEMA, "strict": False}
ANTHROPIC_TOOL = {**WEATHER, "input_schema": WEATHER_SCHEMA}

# One white pixel.
GIF = b"GIF89a\1\0\1\0\x80\0\0\xff\xff\xff\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
ROUTES = [CHAT, COMPLETIONS, MESSAGES, RESPONSES]
CHAT_ROUTES = [CHAT, MESSAGES, RESPONSES]


def asking(route: str, content: Any = "Hi", limit: int = 64, **fields: Any) -> dict[str, Any]:
    """The smallest request that sends `content` to a route."""
    bodies: dict[str, dict[str, Any]] = {
        CHAT: {"messages": [user(content)], "max_tokens": limit},
        COMPLETIONS: {"prompt": content, "max_tokens": limit},
        MESSAGES: {"messages": [user(content)], "max_tokens": limit},
        RESPONSES: {"input": [user(content)], "max_output_tokens": limit},
    }
    return bodies[route] | fields


def text_of(route: str, reply: Any) -> str:
    if route == MESSAGES:
        return "".join(block.get("text", "") for block in reply["content"])
    if route == RESPONSES:
        messages = [item for item in reply["output"] if item["type"] == "message"]
        return "".join(part["text"] for message in messages for part in message["content"])
    choice = reply["choices"][0]
    return str(choice["text"] if route == COMPLETIONS else choice["message"]["content"])


def tokens_of(route: str, reply: Any) -> tuple[int, int, int]:
    """The whole prompt, its cached part, and the output."""
    usage = reply["usage"]
    if route == MESSAGES:
        cached = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + cached, cached, usage["output_tokens"]
    prompt, output = ("input", "output") if route == RESPONSES else ("prompt", "completion")
    cached = usage[f"{prompt}_tokens_details"]["cached_tokens"]
    return usage[f"{prompt}_tokens"], cached, usage[f"{output}_tokens"]


def pieces_of(text: str, most: int = 50) -> list[str | bytes]:
    """Cuts a text into a script: pieces that all differ, and are too long to end a prompt."""
    pieces: list[str | bytes] = []
    while text:
        length = max(3, -(-len(text) // max(1, most - len(pieces))))
        while text[:length] in pieces and length < len(text):
            length += 1
        if len(text) - length < 3 or text[length:] in [*pieces, text[:length]]:
            length = len(text)
        pieces.append(text[:length])
        text = text[length:]
    return pieces


def offering(route: str, schemas: dict[str, Any]) -> list[dict[str, Any]]:
    """A tool for each name, in a route's form."""
    if route == MESSAGES:
        return [{"name": name, "input_schema": schema} for name, schema in schemas.items()]
    functions = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
    return [{"type": "function", **({"function": it} if route == CHAT else it)} for it in functions]


def calls_of(route: str, reply: Any) -> list[tuple[str, Any]]:
    if route == MESSAGES:
        return [(it["name"], it["input"]) for it in reply["content"] if it["type"] == "tool_use"]
    if route == CHAT:
        calls = [it["function"] for it in reply["choices"][0]["message"].get("tool_calls", [])]
    else:
        calls = [item for item in reply["output"] if item["type"] == "function_call"]
    return [(call["name"], json.loads(call["arguments"])) for call in calls]


def streamed_calls(route: str, events: list[Any]) -> list[tuple[str, Any]]:
    """The calls that a stream's deltas add up to."""
    calls: list[list[str]] = []
    for event in events:
        if route == CHAT:
            deltas = event["choices"][0]["delta"].get("tool_calls", [])
            steps = [(it["function"].get("name"), it["function"]["arguments"]) for it in deltas]
        elif route == MESSAGES:
            name = event.get("content_block", {}).get("name")
            steps = [(name, event.get("delta", {}).get("partial_json"))]
        else:
            name = event["item"].get("name") if event["type"].endswith("item.added") else None
            steps = [(name, event["type"].endswith("arguments.delta") and event["delta"])]
        for name, arguments in steps:
            calls += [[name, ""]] if name else []
            if arguments:
                calls[-1][1] += arguments
    return [(name, json.loads(arguments)) for name, arguments in calls]
