#!/usr/bin/env python3
"""Answers a question from text files: embeds their paragraphs, reranks the nearest, and chats.

    kiln serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \
        cross-encoder/ms-marco-MiniLM-L6-v2
    scripts/rag.py "How do I take Ollama's port?" docs/ollama.md docs/embeddings.md

No request names a model, so each gets the server's first for that work.
"""

import argparse
import json
import urllib.request
from pathlib import Path
from typing import Any

CANDIDATES = 8


def post(url: str, **body: Any) -> Any:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def embed(url: str, texts: list[str], side: str) -> list[list[float]]:
    reply = post(f"{url}/v1/embeddings", input=texts, input_type=side, truncate_prompt_tokens=-1)
    return [entry["embedding"] for entry in reply["data"]]


def answer(url: str, question: str, paragraphs: list[str]) -> str:
    (asked,) = embed(url, [question], "query")
    nearness = {
        paragraph: sum(a * b for a, b in zip(asked, vector, strict=True))
        for paragraph, vector in zip(paragraphs, embed(url, paragraphs, "document"), strict=True)
    }
    near = sorted(nearness, key=nearness.__getitem__)[-CANDIDATES:]
    (best,) = post(f"{url}/v1/rerank", query=question, documents=near, top_n=1)["results"]
    messages = [{"role": "user", "content": f"{near[best['index']]} {question}"}]
    reply = post(f"{url}/v1/chat/completions", messages=messages, temperature=0, max_tokens=64)
    return str(reply["choices"][0]["message"]["content"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()
    pieces = [piece.strip() for file in args.files for piece in file.read_text().split("\n\n")]
    print(answer(args.url, args.question, [piece for piece in pieces if piece]))


if __name__ == "__main__":
    main()
