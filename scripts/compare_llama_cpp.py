#!/usr/bin/env python3
"""Runs Kiln and llama.cpp in turn on the CPU, and prints their speeds and the ratios.

    scripts/compare_llama_cpp.py llama.cpp/build/bin/llama-bench
    scripts/compare_llama_cpp.py llama-bench --model FOLDER --gguf SAME_MODEL.gguf

Build llama.cpp natively (-DGGML_NATIVE=ON), with llama-batched-bench beside llama-bench: packaged
builds can be several times slower. Without --gguf, the model must be a dense Qwen3 shape at 4 bits.
llama.cpp then gets random Q4_0 weights, which take the same 4.5 bits each.

Each side's best round counts, and llama.cpp gets the better of its two kinds of attention.
"""

import argparse
import json
import math
import random
import shutil
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
DECODED = 32


@dataclass(frozen=True)
class Work:
    title: str
    prefill: int = 0
    depth: int = 0
    streams: int = 1


WORKS = {
    "decode": Work("Decode", depth=128),
    "prefill": Work("Prefill of 512", prefill=512),
    "streams": Work("16 streams", depth=128, streams=16),
    "deep": Work("Decode, 4,096 deep", depth=4096),
}


def tensor_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """GGUF's tensors for a dense Qwen3, with the inputs of a matrix first."""
    width, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "attn_norm": (width,),
        "attn_q": (width, queries),
        "attn_q_norm": (head,),
        "attn_k": (width, keys),
        "attn_k_norm": (head,),
        "attn_v": (width, keys),
        "attn_output": (queries, width),
        "ffn_norm": (width,),
        "ffn_gate": (width, inner),
        "ffn_up": (width, inner),
        "ffn_down": (inner, width),
    }
    shapes = {"token_embd": (width, config["vocab_size"]), "output_norm": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["output"] = shapes["token_embd"]
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value)) + value.encode()


def setting(name: str, value: str | int | float) -> bytes:
    if isinstance(value, str):
        return text(name) + struct.pack("<I", 8) + text(value)
    if isinstance(value, int):
        return text(name) + struct.pack("<II", 4, value)
    return text(name) + struct.pack("<If", 6, value)


def write_random_gguf(config: dict[str, Any], path: Path) -> None:
    """Norms are f32 ones. Matrices are Q4_0: an f16 scale, then 32 codes, in 18 bytes."""
    settings = {
        "general.architecture": "qwen3",
        "tokenizer.ggml.model": "none",
        "qwen3.vocab_size": config["vocab_size"],
        "qwen3.block_count": config["num_hidden_layers"],
        "qwen3.context_length": config["max_position_embeddings"],
        "qwen3.embedding_length": config["hidden_size"],
        "qwen3.feed_forward_length": config["intermediate_size"],
        "qwen3.attention.head_count": config["num_attention_heads"],
        "qwen3.attention.head_count_kv": config["num_key_value_heads"],
        "qwen3.attention.key_length": config["head_dim"],
        "qwen3.attention.value_length": config["head_dim"],
        "qwen3.attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "qwen3.rope.freq_base": float(config["rope_theta"]),
    }
    shapes, alignment = tensor_shapes(config), 32
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(settings)))
        file.writelines(setting(name, value) for name, value in settings.items())
        offset = 0
        for name, shape in shapes.items():
            kind, size = (0, 4 * shape[0]) if len(shape) == 1 else (2, math.prod(shape) // 32 * 18)
            file.write(text(f"{name}.weight"))
            file.write(struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset))
            offset += size + -size % alignment
        for shape in shapes.values():
            file.write(bytes(-file.tell() % alignment))
            if len(shape) == 1:
                file.write(struct.pack("<f", 1) * shape[0])
                continue
            # Scales of both signs keep the weights centred.
            blocks, scale = shape[0] // 32, 0.2 / math.sqrt(shape[0])
            scales = [struct.pack("<e", sign * scale) for sign in (1, -1)]
            for _ in range(shape[1]):
                row = bytearray(random.randbytes(18 * blocks))
                picked = b"".join(random.choices(scales, k=blocks))
                row[0::18], row[1::18] = picked[0::2], picked[1::2]
                file.write(row)


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, capture_output=True, text=True)
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def kiln_bench(args: argparse.Namespace, *flags: object) -> dict[str, Any]:
    threads = ["--threads", args.threads] if args.threads else []
    command = [args.kiln, "bench", args.model, "--device", "cpu", "--json", *threads]
    return json.loads(output_of(*command, "--repetitions", 1, *flags))


def kiln_speed(args: argparse.Namespace, work: Work) -> float:
    if work.prefill:
        report = kiln_bench(args, "--prefill", work.prefill, "--decode", 0)
        return report["prefill_tokens_per_second"]
    flags = ["--decode", DECODED, "--depth", work.depth, "--streams", work.streams]
    return kiln_bench(args, "--prefill", 0, *flags)["decode_tokens_per_second"]


def llama_speed(args: argparse.Namespace, work: Work, flash_attention: str) -> float:
    common = ["-m", args.gguf, "-t", args.threads, "-ngl", 0, "-fa", flash_attention]
    if work.streams == 1:
        flags = ["-p", work.prefill, "-n", 0 if work.prefill else DECODED, "-d", work.depth]
        report = output_of(args.llama_bench, *common, *flags, "-r", 1, "-o", "json")
        return json.loads(report)[0]["avg_ts"]
    batched = args.llama_bench.with_name("llama-batched-bench")
    flags = ["-c", 8192, "-npp", work.depth, "-ntg", DECODED, "-npl", work.streams]
    lines = output_of(batched, *common, *flags, "--output-format", "jsonl").splitlines()
    return next(json.loads(line) for line in lines if line.startswith("{"))["speed_tg"]


def compare(args: argparse.Namespace) -> None:
    probe = kiln_bench(args, "--prefill", 0, "--decode", 1, "--depth", 1, "--profile")
    # A description such as "cpu (AVX2, 8 threads)".
    args.threads = int(probe["device"].split()[-2])
    bandwidth, weight_bytes = probe["peak_bytes_per_second"], args.gguf.stat().st_size
    print(f"{args.model} ({probe['weights']} weights) on {probe['device']}, in tokens a second\n")
    print("| Work | Kiln | llama.cpp | Ratio |\n|---|---|---|---|", flush=True)
    shares = ""
    for name in args.work:
        kiln = llama = 0.0
        for _ in range(args.rounds):
            kiln = max(kiln, kiln_speed(args, WORKS[name]))
            llama = max(llama, *(llama_speed(args, WORKS[name], on) for on in ("0", "1")))
        print(
            f"| {WORKS[name].title} | {kiln:.1f} | {llama:.1f} | {kiln / llama:.2f} |", flush=True
        )
        if name == "decode":
            limit = bandwidth / weight_bytes
            shares = (
                f" Kiln decodes at {kiln / limit:.0%} of that, llama.cpp at {llama / limit:.0%}."
            )
    print(f"\nThe measured bandwidth is {bandwidth / 1e9:.1f} GB/s.{shares}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("llama_bench", help="the llama-bench program")
    parser.add_argument("--kiln", default=ROOT / "target/release/kiln", help="the kiln program")
    parser.add_argument("--model", default=ROOT / "shapes/dense-0.6b.json", help="for kiln bench")
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    parser.add_argument("--threads", type=int, help="for both (default: Kiln's choice)")
    parser.add_argument("--rounds", type=int, default=3, help="of each work (default: 3)")
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    args = parser.parse_args()
    found = shutil.which(args.llama_bench)
    if not found:
        parser.error(f"{args.llama_bench} is not a program")
    args.llama_bench = Path(found)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.gguf and not args.gguf.is_file():
        parser.error(f"{args.gguf} is not a file")
    with tempfile.TemporaryDirectory() as folder:
        if not args.gguf:
            shape = Path(args.model)
            config = json.loads(shape.read_text()) if shape.is_file() else {}
            bits = config.get("quantization", {}).get("bits")
            if config.get("model_type") != "qwen3" or bits != 4:
                parser.error(f"{shape} is not a dense Qwen3 shape at 4 bits, so give --gguf")
            args.gguf = Path(folder) / "random.gguf"
            write_random_gguf(config, args.gguf)
        compare(args)


if __name__ == "__main__":
    main()
