"""Fresh tiny models with real patches of 16 pixels, against transformers and mlx-vlm, over HTTP.

KILN_SEED draws other models, and KILN_DEVICES lists the devices (by default all three).
"""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.harness import KILN, serving
from support.images import chat_message
from support.tiny import checkpoints, vision
from support.tiny.pictures import noisy_picture, saved
from support.tiny.vision_references import MlxVlm, Transformers

SEED = int(os.environ.get("KILN_SEED", "1"))
DEVICES = os.environ.get("KILN_DEVICES", "reference,cpu,gpu").split(",")
TOKENS = 6
# The other two keep keys in f16, and the CPU rounds activations to 8 bits for quantized weights.
NATS = {"reference": 5e-4, "cpu": 0.03, "gpu": 0.03}

TOKENIZER = vision.tokenizer()
PICTURES = [saved(noisy_picture(*size, SEED)) for size in [(333, 210), (90, 141), (31, 17)]]
FIRST = [("user", ["Compare ", PICTURES[0], " with ", PICTURES[1], "What differs in the two?"])]
SECOND = [*FIRST, ("assistant", ["The colours."]), ("user", [PICTURES[2], "And this?"])]
TEXT = [("user", ["No picture here, only words."])]


@pytest.fixture(scope="module", params=vision.CASES)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision") / request.param
    vision.write(request.param, folder, SEED, patch=16)
    return folder


def ask(server, messages):
    chat = [chat_message(*message) for message in messages]
    options = {"temperature": 0, "max_tokens": TOKENS, "logprobs": True, "top_logprobs": 20}
    return server.post("/v1/chat/completions", messages=chat, **options)


def spell(token):
    return TOKENIZER.decode([token], skip_special_tokens=False)


def assert_agrees(answer, expected, nats):
    assert answer["usage"]["prompt_tokens"] == len(expected.prompt)
    steps = answer["choices"][0]["logprobs"]["content"]
    worst = 0
    for step, choices in zip(steps, expected.steps, strict=False):
        found = {entry["token"]: entry["logprob"] for entry in step["top_logprobs"]}
        worst = max(worst, *(abs(found[spell(token)] - logprob) for token, logprob in choices))
        if step["token"] != spell(choices[0][0]):
            break  # a near tie, after which the two continue different texts
    print(f"{worst:.5f} nats")
    assert steps and worst < nats


@pytest.fixture(scope="module")
def expected(folder):
    reference = Transformers(folder)
    return [reference.reply(messages, TOKENS) for messages in (FIRST, TEXT, SECOND)]


@pytest.mark.parametrize("device", DEVICES)
def test_transformers_in_a_batch_and_on_a_second_turn(folder, expected, device):
    with (
        serving(folder, "--prefill-tokens", "24", device=device) as server,
        ThreadPoolExecutor() as pool,
    ):
        answers = list(pool.map(lambda messages: ask(server, messages), [FIRST, TEXT]))
        answers.append(ask(server, SECOND))
    for answer, reply in zip(answers, expected, strict=True):
        assert_agrees(answer, reply, NATS[device])
    after_images = len(FIRST[0][1][-1]) + len("<\n<assistant\n")
    cached = answers[2]["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= len(expected[0].prompt) - after_images


@pytest.mark.parametrize("converter", ["mlx-vlm", "mlx-vlm 4-bit", "kiln 4-bit"])
def test_mlx_vlm(folder, converter, tmp_path):
    from mlx_vlm.convert import convert

    copy = tmp_path / "copy"
    if converter.startswith("kiln"):
        subprocess.run([KILN, "quantize", folder, copy], check=True)
    else:
        convert(str(folder), str(copy), quantize=converter.endswith("4-bit"))
    config = checkpoints.read_config(copy)
    # mlx-vlm lets an image see itself both ways on global layers too; transformers does not.
    if config["text_config"].get("use_bidirectional_attention"):
        config["text_config"]["use_bidirectional_attention"] = None
        checkpoints.write_config(copy, config)
    reply = MlxVlm(copy, folder).reply(FIRST, TOKENS)
    with serving(copy, device="reference") as server:
        assert_agrees(ask(server, FIRST), reply, NATS["reference"])
