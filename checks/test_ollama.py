"""Ollama's routes, through its official clients, and fill-in-the-middle on every route."""

import json
import subprocess

import numpy as np
import ollama
import pytest
from tokenizers import Tokenizer

from support.harness import ROOT, serving, user, wait_until
from support.samples import (
    AGENT_CALLS,
    AGENT_TEXT,
    AGENT_THINKING,
    CHAT_TOOL,
    COMPLETIONS,
    PLAIN_TEXT,
)
from support.tiny_models import write_scripted

MARKS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
CODE = ["a = 1\n  ", "b = 2\n", "c = 3"]


def client(server):
    return ollama.Client(server.url, trust_env=False)


def in_javascript(server, *calls):
    command = ["node", ROOT / "checks/ollama_client.js", server.url, json.dumps(calls)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def test_the_javascript_client_chats_generates_lists_and_pulls(agent):
    named = {"model": agent.model}
    asked = {**named, "tools": [CHAT_TOOL], "think": True, "messages": [user("Hi")]}
    formatted = {**named, "prompt": "Hi", "format": {"enum": [7]}, "think": False}
    whole, chunks, seven, listed, shown, running, pulled, version, unknown = in_javascript(
        agent,
        ["chat", asked],
        ["chat", {**asked, "stream": True}],
        ["generate", {**formatted, "stream": True}],
        ["list"],
        ["show", named],
        ["ps"],
        ["pull", {**named, "stream": True}],
        ["version"],
        ["chat", {**asked, "model": "other"}],
    )
    for replies in ([whole], chunks):
        messages = [reply["message"] for reply in replies]
        calls = [call["function"] for message in messages for call in message.get("tool_calls", [])]
        assert [(call["name"], call["arguments"]) for call in calls] == AGENT_CALLS
        assert "".join(message["content"] for message in messages) == AGENT_TEXT
        assert "".join(message.get("thinking", "") for message in messages) == AGENT_THINKING
    assert "".join(chunk["response"] for chunk in seven) == "7"
    assert listed["models"][0]["model"] == running["models"][0]["model"] == agent.model
    assert "tools" in shown["capabilities"] and pulled[-1]["status"] == "success"
    assert [int(part) for part in version["version"].split(".")] >= [0, 6, 4]
    assert unknown["status"] == 404 and "not served" in unknown["thrown"]


def test_a_chat_thinks_calls_and_takes_results_by_order(agent):
    asked = {"model": agent.model, "tools": [CHAT_TOOL], "think": True}
    reply = client(agent).chat(**asked, messages=[user("Hi")])
    chunks = list(client(agent).chat(**asked, messages=[user("Hi")], stream=True))
    for messages in ([reply.message], [chunk.message for chunk in chunks]):
        calls = [call.function for message in messages for call in message.tool_calls or []]
        assert [(call.name, call.arguments) for call in calls] == AGENT_CALLS
        assert "".join(message.content for message in messages) == AGENT_TEXT
        assert "".join(message.thinking or "" for message in messages) == AGENT_THINKING
    assert [chunk.done for chunk in chunks][-2:] == [False, True] and reply.done_reason == "stop"
    results = [{"role": "tool", "content": text} for text in ("Rain", "Snow")]
    second = client(agent).chat(**asked, messages=[user("Hi"), reply.message, *results])
    assert second.prompt_eval_count > reply.prompt_eval_count + len(AGENT_THINKING + AGENT_TEXT)


def test_generate_streams_by_default_and_takes_options_and_a_format(plain):
    response = plain.http.post("/api/generate", json={"model": "TINY/plain:latest", "prompt": "Hi"})
    assert response.headers["content-type"] == "application/x-ndjson"
    assert "".join(json.loads(it)["response"] for it in response.text.splitlines()) == PLAIN_TEXT
    # Go's client spells out the fields that it does not use.
    unused = {"suffix": "", "system": "", "template": "", "context": [], "stream": False}
    assert plain.post("/api/generate", prompt="Hi", **unused)["response"] == PLAIN_TEXT
    options = {"num_predict": 2, "num_ctx": 8}
    cut = client(plain).generate(plain.model, "Hi", raw=True, options=options)
    assert (cut.response, cut.done_reason, cut.prompt_eval_count) == ("The quick", "length", 2)
    assert (
        client(plain).generate(plain.model, "Hi", format={"enum": [7]}, think=False).response == "7"
    )
    with pytest.raises(ollama.ResponseError, match="not served") as refusal:
        client(plain).generate("other", "Hi")
    assert refusal.value.status_code == 404 and isinstance(refusal.value.error, str)


def test_desktop_apps_need_their_origin_allowed_and_a_key_guards_every_route(plain_folder):
    with serving(plain_folder, "--cors-origin", "vscode-webview://*", "--threads", "1") as server:
        allowed = server.http.get("/api/tags", headers={"Origin": "vscode-webview://0a1b"})
        assert allowed.headers["access-control-allow-origin"] == "vscode-webview://0a1b"
        for origin in ["tauri://localhost", "https://vscode-webview"]:
            refused = server.http.get("/api/tags", headers={"Origin": origin})
            assert refused.status_code == 403 and "--cors-origin" in refused.json()["error"]
    with serving(plain_folder, "--api-key", "secret", "--threads", "1") as server:
        for route in ["tags", "ps", "version", "show", "pull", "chat", "generate", "embed"]:
            method = "GET" if route in ["tags", "ps", "version"] else "POST"
            assert server.http.request(method, f"/api/{route}").status_code == 401
        keyed = ollama.Client(server.url, headers={"Authorization": "Bearer secret"})
        assert keyed.generate(keyed.list().models[0].model, "Hi").response == PLAIN_TEXT


@pytest.fixture(scope="module")
def coder_folder(tmp_path_factory):
    """Writes `CODE` and then opens another file."""
    folder = write_scripted(tmp_path_factory.mktemp("coder"), [*MARKS[:3], *CODE, MARKS[3], "Next"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_models_are_described_unloaded_and_kept_as_asked(coder_folder, plain_folder):
    with serving(coder_folder, str(plain_folder), "--threads", "1") as server:
        api = client(server)
        coder, other = (model.model for model in api.list().models)
        shown = api.show(coder)
        assert "insert" in shown.capabilities and ".Suffix" in shown.template
        assert "insert" not in api.show(other).capabilities
        context = shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"]
        assert (context, shown.parameters) == (32768, "num_ctx 32768")
        assert other not in [model.model for model in api.ps().models]

        assert api.chat(other, keep_alive="2h").done_reason == "load"
        assert other in [model.model for model in api.ps().models]
        assert api.generate(other, keep_alive=0).done_reason == "unload"
        assert api.generate(other, "Hi", keep_alive=0).response == PLAIN_TEXT
        wait_until(lambda: other not in [it.model for it in api.ps().models], "it is unloaded")
        assert [line.status for line in api.pull(coder, stream=True)][-1] == "success"
        with pytest.raises(ollama.ResponseError, match="--allow-pull"):
            api.pull("someone/other")


def test_a_gap_is_filled_on_each_route(coder_folder, plain):
    prefix, suffix, whole = f"x{MARKS[1]}", "yz", "".join(CODE)
    # A token for each byte, also of the mark that the code only spells, and three real marks.
    length = len(prefix + suffix) + 3
    with serving(coder_folder, "--threads", "1") as server:
        reply = server.post(COMPLETIONS, prompt=prefix, suffix=suffix)
        assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == (whole, length)
        reply = client(server).generate(server.model, prefix, suffix=suffix)
        assert (reply.response, reply.prompt_eval_count) == (whole, length)

        gap = {"input_prefix": prefix[:1], "prompt": prefix[1:], "input_suffix": suffix}
        reply = server.post("/infill", **gap)
        assert (reply["content"], reply["tokens_evaluated"]) == (whole, length)
        assert "".join(it["content"] for it in server.events("/infill", **gap)) == whole
        assert server.post("/infill", **gap, n_indent=2)["content"] == "".join(CODE[:2])
        assert server.post("/infill", **gap, n_predict=0)["content"] == ""
        extra = [{"filename": "a.py", "text": "w" * 500}]
        reply = server.post(
            "/infill", **gap, input_extra=extra, response_fields=["timings/prompt_n"]
        )
        assert list(reply) == ["timings/prompt_n"] and reply["timings/prompt_n"] > 500
    refusal = plain.http.post(COMPLETIONS, json={"prompt": "a", "suffix": "b"})
    assert refusal.status_code == 400 and "fill-in-the-middle" in refusal.text


def test_embeddings_are_those_of_sentence_transformers():
    answers = json.loads((ROOT / "checks/embedding_answers.json").read_text())
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts, expected = answers["texts"], np.array(answers["vectors"][name])
    with serving(name) as server:
        api = client(server)
        vectors = np.array(api.embed(f"{name}:latest", texts).embeddings)
        assert (vectors * expected).sum(axis=1).min() > 0.999
        assert np.allclose(api.embeddings(name, texts[0]).embedding, vectors[0], atol=1e-5)
        (embedded,) = in_javascript(server, ["embed", {"model": name, "input": texts[:2]}])
        assert np.allclose(embedded["embeddings"], vectors[:2], atol=1e-6)
        assert api.show(name).capabilities == ["embedding"]
        with pytest.raises(ollama.ResponseError):
            api.embed(name, texts[-1], truncate=False)
