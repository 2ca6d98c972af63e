#!/usr/bin/env python3
"""Times the benchmark shapes on a GPU with `kiln bench`, and prints a Markdown table.

    scripts/time_gpu.py
    scripts/time_gpu.py --work decode deep --profiles profiles.json

The weights are random. A work that fails, or that falls back to a plainer kernel, is listed with
the cause, and the rest still run. The largest take about 25 GB.
"""

import argparse
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
DENSE, HYBRID, SPEECH = "dense-8b", "hybrid-35b-a3b", "whisper-large-v3-turbo"
DEEP_CROWD = "--prefill 0 --streams 8 --depth 16384 --repetitions 1"
DRAFTS = "--prefill 0 --wrong-drafts 4"
DEEP = "--prefill 0 --repetitions 1 --depth"


def long_prefill(tokens: int) -> str:
    return f"--prefill {tokens} --decode 0 --repetitions 1"


@dataclass(frozen=True)
class Work:
    shape: str
    title: str
    flags: str
    figure: str = "decode_tokens_per_second"


WORKS = {
    "decode": Work(DENSE, "Decode", "--prefill 0"),
    "prefill": Work(
        DENSE, "Prefill of 2,048", "--prefill 2048 --decode 0", "prefill_tokens_per_second"
    ),
    "deep": Work(DENSE, "Decode, 16,384 deep", "--prefill 0 --depth 16384"),
    "streams": Work(DENSE, "32 streams", "--prefill 0 --streams 32"),
    "sampled": Work(
        DENSE, "Decode, sampled", "--prefill 0 --temperature 0.8 --top-k 40 --top-p 0.95"
    ),
    "four": Work(DENSE, "4 streams", "--prefill 0 --streams 4"),
    "eight": Work(DENSE, "8 streams", "--prefill 0 --streams 8"),
    "unmatched": Work(DENSE, "Decode, `ngram` with no match", "--prefill 0 --wrong-drafts 0"),
    "drafts": Work(DENSE, "Steps that check 4 drafted tokens", DRAFTS),
    "f16": Work(DENSE, "8 streams, 16,384 deep, `f16`", DEEP_CROWD),
    "k8v3": Work(DENSE, "8 streams, 16,384 deep, `k8v3`", f"{DEEP_CROWD} --kv-cache k8v3"),
    "hybrid-decode": Work(HYBRID, "Decode", "--prefill 0"),
    "hybrid-prefill": Work(
        HYBRID, "Prefill of 2,048", "--prefill 2048 --decode 0", "prefill_tokens_per_second"
    ),
    "long": Work(DENSE, "Prefill of 32,768", long_prefill(32768), "prefill_tokens_per_second"),
    "hybrid-long": Work(
        HYBRID, "Prefill of 65,536", long_prefill(65536), "prefill_tokens_per_second"
    ),
    "hybrid-deep": Work(HYBRID, "Decode, 65,536 deep", f"{DEEP} 65536"),
    "hybrid-streams": Work(HYBRID, "4 streams", "--prefill 0 --streams 4"),
    "hybrid-drafts": Work(HYBRID, "Steps that check 4 drafted tokens", DRAFTS),
    "27b": Work("hybrid-27b", "Decode", "--prefill 0"),
    "27b-drafts": Work(
        "hybrid-27b", "Steps that check 4, as Macs do", f"{DRAFTS} --disable-kernel half_matvec"
    ),
    "gemma": Work("gemma4-26b-a4b", "Decode", "--prefill 0"),
    "gpt-oss": Work("gpt-oss-20b", "Decode", "--prefill 0"),
    "mla": Work("mla-16b-a2b", "Decode", "--prefill 0"),
    "nvfp4": Work("dense-8b-nvfp4", "Decode", "--prefill 0"),
    "q4_k_m": Work("dense-8b-q4_k_m", "Decode", "--prefill 0"),
    "mamba": Work("mamba-30b-a3b", "Decode", "--prefill 0"),
    "sparse": Work("sparse-38b-a6b", "Decode, 4,096 deep", f"{DEEP} 4096"),
    "sparse-deep": Work("sparse-38b-a6b", "Decode, 65,536 deep", f"{DEEP} 65536"),
    "speech": Work(SPEECH, "Real-time factor", "--decode 128", "real_time_factor"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kiln", default=str(ROOT / "target/release/kiln"))
    parser.add_argument("--shapes", type=Path, default=ROOT / "shapes")
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--profiles", type=Path, help="also write each kernel's time to this file")
    options = parser.parse_args()

    reports: dict[str, Any] = {}
    print("| Shape | Work | Result |\n|---|---|---|", flush=True)
    for name in options.work:
        work = WORKS[name]
        command = [options.kiln, "bench", options.shapes / f"{work.shape}.json", "--json"]
        command += ["--device", options.device, "--text-only", *work.flags.split()]
        command += ["--profile"] if options.profiles else []
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        warnings = [line for line in run.stderr.splitlines() if line.startswith("warning:")]
        if warnings:
            result = f"not timed as shipped: {' '.join(warnings)}"
        elif run.returncode == 0:
            reports[name] = json.loads(run.stdout)
            result = f"{reports[name][work.figure]:,.1f}"
        else:
            result = f"failed with status {run.returncode}: {' '.join(run.stderr.split()[-60:])}"
        print(f"| `{work.shape}` | {work.title} | {result} |", flush=True)
        if options.profiles:
            options.profiles.write_text(json.dumps(reports, indent=1))
    for device in {report["device"] for report in reports.values()}:
        print(f"\nOn {device}, with random weights. Speeds are tokens a second.")
    return int(reports.keys() != set(options.work))


if __name__ == "__main__":
    raise SystemExit(main())
