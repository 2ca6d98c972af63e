#!/usr/bin/env python3
"""Runs Kiln and whisper.cpp in turn on the CPU, both greedy, and prints their times and the ratio.

    scripts/compare_whisper_cpp.py whisper.cpp/build/bin/whisper-cli ggml-base.bin speech.wav

Build whisper.cpp natively (-DGGML_NATIVE=ON): packaged builds can be several times slower. Each
time is of the whole command, loading included, and each side's best round counts. Both are told the
language, which spares whisper.cpp a second pass of its encoder.
"""

import argparse
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("whisper_cli")
    parser.add_argument("ggml_model")
    parser.add_argument("audio")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--kiln", default=str(ROOT / "target/release/kiln"))
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    shared = ["--threads", options.threads, "--language", "en", options.audio]
    greedy = ["--beam-size", "1", "--best-of", "1", "--no-fallback"]
    commands = {
        "Kiln": [options.kiln, "transcribe", options.model, "--device", "cpu", *shared],
        "whisper.cpp": [options.whisper_cli, "--model", options.ggml_model, *greedy, *shared],
    }
    best = dict.fromkeys(commands, float("inf"))
    for _ in range(options.rounds):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            best[name] = min(best[name], time.perf_counter() - start)
    times = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in best.items())
    print(f"{times}: Kiln is {best['whisper.cpp'] / best['Kiln']:.2f} times as fast")


if __name__ == "__main__":
    main()
