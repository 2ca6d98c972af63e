"""Real chat templates and tokenizers, against transformers.

`KILN_TEMPLATES` is a folder of `.jinja` templates, which `.ci/install` takes from llama.cpp's
sources; those named for one of Kiln's families are checked, through the `inspect` example.
`KILN_TOKENIZERS` may list, with `:` between them, model folders whose tokenizers to check beside
SmolLM2's and Whisper's.
"""

import itertools
import json
import os
import re
from pathlib import Path

import jinja2
import jsonschema
import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from chat_driver import Inspector, byte_tokenizer, write_model
from support.harness import KILN

FAMILIES = re.compile(
    r"Qwen|meta-llama|[Mm]istral|google-gemma|GLM|DeepSeek-(R1|V3\.1)|gpt-oss|Phi-3|LFM|SmolLM"
    "|Hermes|MiniMax-M2|Laguna|granite|Nemotron|Ministral"
)
ALL_TEMPLATES = sorted(Path(os.environ["KILN_TEMPLATES"]).glob("*.jinja"))
TEMPLATES = [path for path in ALL_TEMPLATES if FAMILIES.search(path.stem)]
assert TEMPLATES, "KILN_TEMPLATES has no templates"
TOKENIZERS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"]
TOKENIZERS += filter(None, os.environ.get("KILN_TOKENIZERS", "").split(":"))


def tool(name, properties, required, **more):
    parameters = {"type": "object", "properties": properties, "required": required, **more}
    function = {"name": name, "description": f"Runs <{name}> & 'more'.", "parameters": parameters}
    return {"type": "function", "function": function}


def typed(kind, **more):
    return {"type": kind, "description": "Süß.", **more}


TOOLS = [
    tool(
        "get_weather",
        {
            "city": typed("string"),
            "zip": typed("string"),
            "unit": typed("string", enum=["c", "f"]),
            "days": typed("integer", minimum=1, maximum=9),
            "margin": typed("number", default=1e-7, minimum=0, maximum=10),
            "exact": typed("boolean"),
            "tags": typed("array", items={"type": "string"}, maxItems=3),
            "area": typed("object", properties={"x": typed("integer")}, required=["x"]),
        },
        ["city", "days"],
    ),
    tool("find-file", {"glob": typed("string", pattern="^[a-z]{2,5}$")}, ["glob"]),
]
# Schemas as agents and their libraries write them, and a tool with nothing but a name.
LOOSE_TOOLS = [
    tool(
        "edit",
        {
            "path": {"type": ["string", "null"], "default": None},
            "mode": {"anyOf": [{"type": "string", "enum": ["a"]}, {"type": "null"}]},
            "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}},
            "extra": {"type": "object", "additionalProperties": {}},
            "items": {},
            "type": {"enum": [1, True]},
        },
        [],
        additionalProperties=False,
        **{"$defs": {"edit": {"type": "object", "properties": {"old": {"type": "string"}}}}},
    ),
    {"type": "function", "function": {"name": "list_all"}},
    tool("pick", {"size": typed("integer", enum=[1, 2], default=1)}, []),
    tool("sort", {"order": typed("string", enum=["a"], default=None)}, []),
]
ARGUMENTS = [
    {
        "city": 'Zürich "old town" 東京\nit\'s <b>, {x}',
        "zip": "8001",
        "days": 3,
        "margin": 0.5,
        "exact": True,
        "tags": ["a", "b c"],
        "area": {"x": -1},
    },
    {"glob": "abc"},
]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(count, content="", **more):
    made = [
        {
            "id": f"call0000{at}",
            "type": "function",
            "function": {"name": TOOLS[at]["function"]["name"], "arguments": ARGUMENTS[at]},
        }
        for at in range(count)
    ]
    return say("assistant", content, tool_calls=made, **more)


def result(at, content=None):
    return say("tool", content or f"Result{at}", tool_call_id=f"call0000{at}")


def parts(*texts):
    return [{"type": "text", "text": text} if text else {"type": "image"} for text in texts]


SYSTEM, USER, AGAIN = say("system", "Rules é."), say("user", "First?"), say("user", "Second?")
ANSWER = say("assistant", "Answer.")
THOUGHT = {"reasoning_content": "Pondering."}
# Each is the conversation, the words that must reach the prompt, and the rest of the request.
CASES = {
    "user": ([USER], ["First?"], {}),
    "turns": ([SYSTEM, USER, {**ANSWER, **THOUGHT}, AGAIN], ["Rules", "Answer", "Second"], {}),
    "closed": ([USER, {**ANSWER, **THOUGHT}], ["Answer"], {"prompt_end": "closed"}),
    "prefill": ([USER, ANSWER], ["Answer"], {"prompt_end": "continue"}),
    "thinking on": ([USER], ["First?"], {"variables": {"enable_thinking": True}}),
    "thinking off": ([USER], ["First?"], {"variables": {"enable_thinking": False}}),
    "parts": ([say("user", parts("One", "Two"))], ["One", "Two"], {}),
    "late system": ([SYSTEM, USER, ANSWER, say("system", "Late"), AGAIN], ["Rules", "Late"], {}),
    "two systems": ([SYSTEM, say("system", "Late"), USER], ["Rules", "Late"], {}),
    "two users": ([USER, AGAIN], ["First?", "Second?"], {}),
    "greeting": ([SYSTEM, ANSWER, USER], ["Answer", "First?"], {}),
    "tools": ([SYSTEM, USER], ["Rules", "find-file"], {"tools": TOOLS}),
    "loose tools": ([USER], ["edits"], {"tools": LOOSE_TOOLS[:1]}),
    "bare tool": ([USER], ["list_all"], {"tools": LOOSE_TOOLS[1:2]}),
    "odd defaults": ([USER], ["size", "order"], {"tools": LOOSE_TOOLS[2:]}),
    "empty turns": ([USER, say("assistant", ""), say("user", ""), AGAIN], ["Second?"], {}),
    "only system": ([SYSTEM], ["Rules"], {}),
    "stray result": ([USER, ANSWER, result(0)], ["Result0"], {}),
    "past tools": ([USER, calls(1), result(0), ANSWER, AGAIN], ["8001", "Result0"], {}),
    "call": (
        [USER, calls(1, **THOUGHT), result(0)],
        ["find-file", "8001", "Result0"],
        {"tools": TOOLS},
    ),
    "system after result": (
        [SYSTEM, USER, calls(1), result(0), say("system", "Late")],
        ["find-file", "8001", "Result0", "Late"],
        {"tools": TOOLS},
    ),
    "null content": (
        [USER, calls(1, None), result(0), AGAIN],
        ["find-file", "8001", "Result0", "Second?"],
        {"tools": TOOLS},
    ),
    "parallel calls": (
        [SYSTEM, USER, calls(2, "Wait.", **THOUGHT), result(0), result(1), ANSWER, AGAIN],
        ["Runs <find", "8001", "abc", "Result0", "Result1", "Answer"],
        {"tools": TOOLS},
    ),
}


@pytest.fixture(scope="module")
def kiln():
    inspector = Inspector(str(Path(KILN).parent / "examples/inspect"))
    yield inspector
    inspector.close()


@pytest.fixture(scope="module", params=TEMPLATES, ids=lambda path: path.stem)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param.stem)
    write_model(request.param.read_text(encoding="utf-8"), folder)
    return folder, AutoTokenizer.from_pretrained(folder)


def reference(tokenizer, messages, tools=None, prompt_end=None, variables=None):
    """What transformers renders; nothing if the template refuses."""
    try:
        return tokenizer.apply_chat_template(
            messages,
            tools=tools,
            tokenize=False,
            add_generation_prompt=prompt_end is None,
            continue_final_message=prompt_end == "continue",
            **(variables or {}),
        )
    except (jinja2.TemplateError, TypeError, ValueError, RecursionError):
        return ""


def with_empty_content(messages, empty):
    return [
        {**each, "content": each["content"] or empty} if "tool_calls" in each else each
        for each in messages
    ]


@pytest.mark.parametrize("case", CASES)
def test_prompt_is_whole_and_equals_that_of_transformers(kiln, model, case):
    (folder, tokenizer), (messages, words, request) = model, CASES[case]
    prompt = kiln.ask(folder, messages=messages, **request)
    assert [word for word in words if word not in prompt["text"]] == []
    assert prompt["tokens"] == tokenizer.encode(prompt["text"], add_special_tokens=False)

    # Kiln departs from a template only where that drops a part, prints a Python value or has no
    # form for results. Beside calls, it picks the kind of empty content that the template takes.
    if case == "thinking off" and "gpt-oss" in folder.name:
        # It always thinks, so it is told to think little.
        request = {"variables": {"reasoning_effort": "low"}}
    if "Result0\n\nLate" in prompt["text"]:
        # A template that has no fixed place for a later system message.
        messages = [*messages[:-2], result(0, "Result0\n\nLate")]
    expected = reference(tokenizer, messages, **request)
    is_dumped = "'text'" in expected or '"text": "One' in expected
    frames = ("<tool_response>", "The tool returned:")
    wraps_results = any(frame in prompt["text"] and frame not in expected for frame in frames)
    if all(word in expected for word in words) and not is_dumped and not wraps_results:
        with_string = reference(tokenizer, with_empty_content(messages, ""), **request)
        if prompt["text"] != with_string:
            # `apply_chat_template` would delete null content before the template saw it.
            [with_null], _ = render_jinja_template(
                [with_empty_content(messages, None)],
                tools=request.get("tools"),
                chat_template=tokenizer.chat_template,
                add_generation_prompt=True,
                **tokenizer.special_tokens_map,
            )
            assert any("tool_calls" in each for each in messages)
            assert prompt["text"] == with_null


def test_control_tokens_in_messages_stay_text(kiln, model):
    folder, tokenizer = model
    special = {at: token for at, token in tokenizer.added_tokens_decoder.items() if token.special}

    def control_tokens(text):
        messages = [say("system", text), say("user", text), calls(1), result(0, text)]
        prompt = kiln.ask(folder, messages=messages, tools=TOOLS)
        assert tokenizer.decode(prompt["tokens"]) == prompt["text"]
        return [token for token in prompt["tokens"] if token in special]

    assert control_tokens("".join(token.content for token in special.values())) == control_tokens(
        "x"
    )


def test_images_become_the_placeholder_also_in_results(kiln, model):
    folder, tokenizer = model
    messages = [say("user", parts(None, "First?"))]
    expected = reference(tokenizer, messages)
    plain = tokenizer.encode(reference(tokenizer, [say("user", parts("First?"))]))
    placeholders = {token for token in tokenizer.encode(expected) if token > 255} - set(plain)
    if not placeholders:
        with pytest.raises(AssertionError, match="takes no images"):
            kiln.ask(folder, messages=messages)
        return
    assert kiln.ask(folder, messages=messages)["text"] == expected
    messages += [calls(1), result(0, parts("Result0", None))]
    tokens = kiln.ask(folder, messages=messages, tools=TOOLS)["tokens"]
    assert {tokens.count(token) for token in placeholders} == {2}


def test_the_next_turn_repeats_the_prompt_up_to_a_late_snapshot(kiln, model):
    folder, _ = model
    first = kiln.ask(folder, messages=[USER])
    second = kiln.ask(folder, messages=[USER, ANSWER, AGAIN])
    kept = max(at for at in first["snapshots"] if first["tokens"][:at] == second["tokens"][:at])
    assert len(first["tokens"]) - kept <= 32


def test_a_system_message_after_a_result_costs_no_thinking(kiln, model):
    loop = [SYSTEM, USER, calls(1, **THOUGHT), result(0)]
    shown = [
        "Pondering" in kiln.ask(model[0], messages=messages, tools=TOOLS)["text"]
        for messages in (loop, [*loop, say("system", "Late")])
    ]
    assert shown[1] or not shown[0]


def parsed_calls(reply):
    return [(call["name"], json.loads(call["arguments"])) for call in reply["calls"]]


@pytest.mark.parametrize("count", [1, 2])
def test_a_rendered_call_parses_back_cut_at_every_byte(kiln, model, count):
    folder, tokenizer = model
    request = {"tools": TOOLS, "variables": {"enable_thinking": False}}
    asked = kiln.ask(folder, messages=[USER], **request)
    whole = kiln.ask(folder, messages=[USER, calls(count)], prompt_end="closed", **request)
    ends = [tokenizer.decode([token]) for token in asked["end_tokens"]]

    # The reply is what follows the question, less the start and the end of the turn.
    before, after = (prompt["text"].rsplit("First?", 1)[1] for prompt in (asked, whole))
    pairs = zip(tokenizer.encode(before), tokenizer.encode(after), strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    reply = tokenizer.decode(tokenizer.encode(after)[shared:])
    for end in ends:
        reply = reply.split(end)[0]
    if before.rstrip().endswith("<think>") and "</think>" not in reply:
        reply = "</think>" + reply
    elif before.rstrip().endswith("</think>"):
        reply = reply.split("</think>")[-1]

    cuts = [tokenizer.encode(reply), byte_tokenizer().encode(reply).ids]
    expected = [(TOOLS[at]["function"]["name"], ARGUMENTS[at]) for at in range(count)]
    for parsed in kiln.ask(folder, messages=[USER], replies=cuts, **request)["replies"]:
        # A template that takes one call a message has ended the turn after the first.
        assert parsed_calls(parsed) == expected[: 1 + ("find-file" in reply)], reply
        assert parsed["text"].strip() == "", reply
    # The grammar that holds a call must allow what the model was trained to write.
    assert kiln.ask(folder, messages=[USER], replies=cuts[:1], **request)["barred_at"] == [None], (
        reply
    )


def test_random_replies_under_a_required_call_are_valid_calls(kiln, model):
    request = {"tools": TOOLS, "tool_choice": "required", "thinking_budget": 3, "samples": 12}
    replies = kiln.ask(model[0], messages=[USER], **request)["replies"]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    assert len(replies) >= 4
    for reply in replies:
        assert reply["calls"] and not reply["text"], reply
        for name, arguments in parsed_calls(reply):
            jsonschema.validate(arguments, schemas[name])


def test_random_replies_under_a_schema_are_valid(kiln, model):
    schema = TOOLS[0]["function"]["parameters"]
    request = {"schema": schema, "thinking_budget": 3, "samples": 6}
    replies = kiln.ask(model[0], messages=[USER], **request)["replies"]
    assert len(replies) >= 3
    for reply in replies:
        jsonschema.validate(json.loads(reply["text"]), schema)


SENTENCES = "Hello,  world!\n\n\tIt's 12345 ° 東京 🦀 naïve x  7\r\n  def f(a_b): return a_b**2 "


@pytest.mark.parametrize("only_merges", [False, True])
@pytest.mark.parametrize("name", TOKENIZERS)
def test_tokens_equal_those_of_transformers(kiln, name, only_merges, tmp_path):
    folder = Path(name)
    if not folder.is_dir():
        folder = Path(snapshot_download(name, allow_patterns=["*token*", "vocab*", "merges.txt"]))
    if only_merges and (folder / "merges.txt").exists():
        for file in folder.iterdir():
            if file.name != "tokenizer.json":
                (tmp_path / file.name).symlink_to(file)
        folder = tmp_path
    # AutoTokenizer may rebuild a pipeline from its class, and so drops SmolLM2's rule for digits.
    loader = AutoTokenizer if folder == tmp_path else PreTrainedTokenizerFast
    tokenizer = loader.from_pretrained(folder)
    for text in ["", " a", SENTENCES, f"a{tokenizer.eos_token} b", SENTENCES * 900]:
        answer = kiln.ask(folder, text=text)
        assert answer["bare"] == tokenizer.encode(text, add_special_tokens=False)
        if folder != tmp_path:
            assert answer["tokens"] == tokenizer.encode(text)
        assert answer["text"] == tokenizer.decode(answer["tokens"], skip_special_tokens=True)
