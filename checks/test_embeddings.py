"""Real embedders and a reranker, against answers that were recorded from sentence-transformers."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest

from support.harness import ROOT, SMOL, serving, serving_several, user

ANSWERS = json.loads((Path(__file__).parent / "embedding_answers.json").read_text())
QUERY, TEXTS = ANSWERS["query"], ANSWERS["texts"]
MINI, *OTHERS = ANSWERS["vectors"]
((RERANKER, LOGITS),) = ANSWERS["logits"].items()
CUT = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def workflow():
    with serving_several([SMOL, MINI, RERANKER]) as server:
        yield server


def embed(server, texts, **settings):
    reply = server.openai.embeddings.create(model="", input=texts, **settings)
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return np.array([entry.embedding for entry in reply.data])


@pytest.mark.parametrize(
    ("model", "device", "cosine", "texts"),
    [
        *((model, "cpu", 0.9999, 4) for model in [MINI, *OTHERS]),
        # The long text would take these two backends a while.
        *((model, "reference", 0.9999, 3) for model in [MINI, *OTHERS]),
        (MINI, "gpu", 0.999, 3),
    ],
)
def test_vectors_are_those_of_sentence_transformers(model, device, cosine, texts):
    with serving(model, device=device) as server:
        vectors = embed(server, TEXTS[:texts], encoding_format="float", extra_body=CUT)
        planned = server.metrics()["kiln_memory_planned_bytes"]
        assert device != "cpu" or server.peak_memory() < planned
    assert np.sum(vectors * ANSWERS["vectors"][model][:texts], axis=1).min() > cosine
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)


def test_a_vector_does_not_depend_on_its_batch_or_its_encoding(workflow):
    texts = [f"{'clay ' * (index % 40)}{index}" for index in range(120)]
    together = workflow.post("/v1/embeddings", input=texts)
    for index in [0, 57, 119]:
        alone = workflow.post("/v1/embeddings", input=texts[index], encoding_format="base64")
        numbers = np.frombuffer(base64.b64decode(alone["data"][0]["embedding"]), "<f4")
        assert (numbers == np.float32(together["data"][index]["embedding"])).all()
    whole = np.array(together["data"][0]["embedding"][:64])
    short = embed(workflow, texts[0], dimensions=64, encoding_format="float")
    assert np.allclose(short, whole / np.linalg.norm(whole), atol=1e-6)


def test_scores_are_those_of_a_cross_encoder_best_first(workflow):
    documents = [*TEXTS[:-1], {"text": TEXTS[-1]}]
    results = workflow.post("/v1/rerank", query=QUERY, documents=documents)["results"]
    assert [result["index"] for result in results] == list(np.argsort(LOGITS)[::-1])
    scores = np.array([result["relevance_score"] for result in results])
    assert np.allclose(np.log(scores / (1 - scores)), sorted(LOGITS, reverse=True), atol=0.01)


def test_each_rerank_dialect_gets_its_own_shape(workflow):
    asked = {"query": QUERY, "top_n": 1, "return_documents": True}
    (best,) = workflow.post("/v2/rerank", **asked, documents=TEXTS[2::-1])["results"]
    assert (best["index"], best["document"]) == (2, {"text": TEXTS[0]})
    bare = workflow.post("/rerank", **asked, texts=TEXTS[2::-1])
    assert bare == [{"index": 2, "score": best["relevance_score"], "text": TEXTS[0]}]


def test_the_rag_script_retrieves_reranks_and_answers_through_one_server(workflow, tmp_path):
    # More notes than the script hands to the reranker, with the one that matters in their midst.
    notes = [f"Shelf {number} holds glazes." for number in range(20)]
    notes[9:9] = ["The studio's cat is called Biscuit.", "The studio's dog is called Raku."]
    (tmp_path / "notes.txt").write_text("\n\n".join(notes))
    script = [sys.executable, ROOT / "scripts/rag.py", "--url", workflow.url]
    question = "What is the studio's cat called?"
    answer = subprocess.check_output([*script, question, tmp_path / "notes.txt"], text=True)
    assert "Biscuit" in answer


def test_a_chat_to_an_embedder_names_a_model_that_chats(workflow):
    with pytest.raises(openai.BadRequestError, match=f"'{SMOL}' does"):
        workflow.openai.chat.completions.create(model=MINI, messages=[user("Hi")])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": TEXTS[-1]}, "256 maximum"),
        ({"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ({"input": []}, "must not be empty"),
        ({"input": "a", "dimensions": 385}, "from 1 to 384"),
        ({"input": "a", "extra_body": {"prompt_name": "poem"}}, "prompts are document, query"),
        ({"input": "a", "model": SMOL}, f"'{MINI}' does"),
    ],
)
def test_bad_input_is_refused_with_its_cause(workflow, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        workflow.openai.embeddings.create(**{"model": MINI} | fields)
