#!/usr/bin/env python3
"""Times Kiln's CPU and sentence-transformers on the same passages and threads, in turn.

Kiln's time is that of one request over HTTP. Both include tokenizing. Needs Linux.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

import numpy as np
import sentence_transformers
import torch

from support.harness import Server, serving

Embed = Callable[[list[str]], np.ndarray]


def passages(count: int) -> list[str]:
    """Runs of 8 to 256 words of Python's language reference, evenly spread on a log scale."""
    words, random = " ".join(topics.values()).split(), Random(0)
    lengths = [round(2 ** random.uniform(3, 8)) for _ in range(count)]
    starts = [random.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


def by_kiln(server: Server, texts: list[str]) -> np.ndarray:
    reply = server.post("/v1/embeddings", input=texts, truncate_prompt_tokens=-1)
    return np.array([entry["embedding"] for entry in reply["data"]])


def processor_seconds(server: Server) -> float:
    """Of this process and the server together."""
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return time.process_time() + (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def compare(args: argparse.Namespace, server: Server) -> None:
    torch.set_num_threads(args.threads)
    model = sentence_transformers.SentenceTransformer(args.model, device="cpu")
    peer = partial(model.encode, batch_size=args.batch_size, normalize_embeddings=True)
    engines: dict[str, Embed] = {"Kiln": partial(by_kiln, server), "sentence-transformers": peer}
    texts = passages(args.passages)
    for embed in engines.values():
        embed(texts[:32])
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in engines}
    for _ in range(args.rounds):
        vectors = []
        for name, embed in engines.items():
            wall, processor = time.perf_counter(), processor_seconds(server)
            vectors.append(embed(texts))
            times[name].append((time.perf_counter() - wall, processor_seconds(server) - processor))
    tokens = sum(map(len, model.tokenizer(texts, truncation=True)["input_ids"]))
    print(f"{args.model}: {len(texts)} passages, {tokens} tokens, {args.threads} threads")
    for name, rounds in times.items():
        wall, processor = map(statistics.median, zip(*rounds, strict=True))
        each = ", ".join(f"{seconds:.1f}" for seconds, _ in rounds)
        print(f"{name}: {len(texts) / wall:.1f} passages/s ({each} s), {processor:.1f} s of CPU")
    print(f"least cosine: {(vectors[0] * vectors[1]).sum(axis=1).min():.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--batch-size", type=int, default=32, help="of sentence-transformers")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with serving(args.model, "--threads", str(args.threads)) as server:
        compare(args, server)


if __name__ == "__main__":
    main()
