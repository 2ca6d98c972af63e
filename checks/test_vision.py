"""SmolVLM's real weights, against the answers that scripts/record_smolvlm.py recorded."""

import json
import struct
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from support.harness import KILN, serving, user
from support.images import (
    ANSWER_TOKENS,
    ANSWERS,
    SMOLVLM,
    anthropic_image,
    chat_message,
    questions,
    responses_image,
)
from support.samples import CHAT, CHAT_ROUTES, GIF, MESSAGES, RESPONSES, asking
from support.tiny.pictures import saved

QUESTIONS = questions()
RECORDED = json.loads(ANSWERS.read_text())["answers"]
COLOUR = "What colour is this image?"
IMAGE_PART = {
    CHAT: lambda file: chat_message("user", [file])["content"][0],
    MESSAGES: anthropic_image,
    RESPONSES: responses_image,
}


def ask(server, *messages, **fields):
    return server.post(CHAT, messages=messages, temperature=0, max_tokens=ANSWER_TOKENS, **fields)


def text_of(answer):
    return answer["choices"][0]["message"]["content"]


def filled(colour):
    return saved(Image.new("RGB", (64, 48), colour))


@pytest.fixture(scope="module")
def untiled_folder(tmp_path_factory):
    """The same weights with one tile for each image, for checks that need no exact answer."""
    pulled = subprocess.run([KILN, "pull", SMOLVLM], capture_output=True, text=True, check=True)
    folder = tmp_path_factory.mktemp("untiled")
    for file in Path(pulled.stdout.strip()).iterdir():
        if file.name == "preprocessor_config.json":
            settings = json.loads(file.read_text()) | {"size": {"longest_edge": 512}}
            (folder / file.name).write_text(json.dumps(settings))
        else:
            (folder / file.name).symlink_to(file)
    return folder


@pytest.fixture(scope="module")
def untiled(untiled_folder):
    with serving(untiled_folder) as server:
        yield server


@pytest.mark.parametrize("name", QUESTIONS)
def test_greedy_answers_are_those_of_transformers(sighted, name):
    answer = ask(sighted, chat_message("user", list(QUESTIONS[name])), logprobs=True)
    # The phone's picture must get the answer of its upright twin.
    expected = RECORDED[name.removesuffix(" from a phone")]
    assert answer["usage"]["prompt_tokens"] == expected["prompt_tokens"]
    assert text_of(answer).strip() == expected["text"].strip()
    found = [step["logprob"] for step in answer["choices"][0]["logprobs"]["content"]]
    # The cache is f16.
    assert found == pytest.approx(RECORDED[name]["logprobs"][: len(found)], abs=0.05)


def test_a_second_turn_neither_encodes_nor_reads_the_image_again(untiled):
    first = chat_message("user", [filled("green"), COLOUR])
    reply = ask(untiled, first)
    encoded = untiled.metrics()["kiln_encoder_steps_total"]
    said = {"role": "assistant", "content": text_of(reply)}
    second = ask(untiled, first, said, user("Is it dark?"))
    assert "green" in text_of(reply).lower()
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    assert untiled.metrics()["kiln_encoder_steps_total"] == encoded


@pytest.mark.parametrize(
    ("route", "colour"), [(CHAT, "red"), (MESSAGES, "blue"), (RESPONSES, "yellow")]
)
def test_each_api_shows_the_model_its_image(untiled, route, colour):
    text = {"type": "input_text" if route == RESPONSES else "text", "text": COLOUR}
    body = asking(route, [IMAGE_PART[route](filled(colour)), text], 12, temperature=0)
    assert colour in json.dumps(untiled.post(route, **body)).lower()


def test_a_tool_result_may_hold_an_image(untiled):
    """The model is too small to follow a tool call, so this looks at what it is shown."""
    call = {"type": "tool_use", "id": "call_1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "call_1"}
    result["content"] = [anthropic_image(filled("purple"))]
    messages = [user("Look."), {"role": "assistant", "content": [call]}, user([result])]
    encoded = untiled.metrics()["kiln_encoder_steps_total"]
    usage = untiled.post(MESSAGES, messages=messages, max_tokens=1)["usage"]
    assert untiled.metrics()["kiln_encoder_steps_total"] == encoded + 1
    counted = untiled.post(f"{MESSAGES}/count_tokens", messages=messages)["input_tokens"]
    assert counted == usage["input_tokens"] + usage["cache_read_input_tokens"] > 64


def test_run_takes_an_image(untiled_folder, tmp_path):
    (tmp_path / "a.png").write_bytes(filled("red"))
    command = [KILN, "run", untiled_folder, COLOUR, "--image", tmp_path / "a.png"]
    options = ["--device", "cpu", "--temperature", "0", "--max-tokens", "12"]
    said = subprocess.run([*command, *options], capture_output=True, text=True, check=True)
    assert "red" in said.stdout.lower()


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_bad_images_get_a_400_that_names_the_cause(untiled, route):
    good = filled("red")
    huge = good[:16] + struct.pack(">II", 100_000, 100_000) + good[24:]
    encoded = untiled.metrics()["kiln_encoder_steps_total"]
    for files, cause in [
        ([b"not an image"], "image 1 is not a PNG"),
        ([good, QUESTIONS["scene"][0][:2000]], "image 2 cannot be decoded"),
        ([huge], "100000x100000 pixels"),
        ([GIF] * 101, "too many images"),
    ]:
        response = untiled.http.post(route, json=asking(route, list(map(IMAGE_PART[route], files))))
        assert response.status_code == 400 and cause in response.text
    assert untiled.metrics()["kiln_encoder_steps_total"] == encoded
