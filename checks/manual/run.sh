#!/usr/bin/env bash
# The checks that CI leaves out. With arguments, it runs only those stages: checks/manual/run.sh gpu
#
#   pip install -r checks/requirements.txt torch torchvision transformers accelerate \
#       'mlx[cpu]' mlx-lm mlx-vlm sentencepiece
#
# KILN_DEVICES    the backends to compare, such as reference,cpu,gpu
# KILN_LLAMA_CPP  llama.cpp's source, for its converter and its vocabulary tests
# KILN_AUDIO      a folder of recordings; see scripts/support/recordings.py
set -euo pipefail
cd "$(dirname "$0")/../.."

# Fresh comparisons with transformers, mlx-lm and mlx-vlm, and the memory ceiling at full size.
parity() {
    cargo build --locked --release --bins --examples
    pytest checks/manual --ignore checks/manual/test_real_agents.py
}

# Coding agents and agent libraries, at the versions that the docs name.
agents() {
    cargo build --locked --release
    pip install -q 'pydantic-ai-slim[openai]==2.82.0' openai-agents==0.28.0
    npm install --silent --no-package-lock --prefix checks/manual/clients
    PATH="$PWD/checks/manual/clients/node_modules/.bin:$PATH" pytest checks/manual/test_real_agents.py
}

soak() {
    cargo build --locked --release
    scripts/soak.py
}

# On a hardware GPU the op cases also run at the sizes of the benchmark shapes.
gpu() {
    KILN_REQUIRE_GPU=1 cargo test --locked --release -p kiln-gpu -p kiln
    cargo run --locked --release -- doctor --device gpu
    scripts/time_gpu.py
}

# Every small op case, of which CI takes a sample, on a software adapter and as Metal source.
cases() {
    KILN_CASES="" KILN_REQUIRE_GPU=1 cargo test --locked -p kiln-gpu --lib -- in_other_ops launch_every_kernel_conform
}

# A real model through the Metal source, which is compiled for this machine.
metal() {
    local root
    root=$(mktemp -d)
    cargo run --locked --release -- quantize HuggingFaceTB/SmolLM2-135M-Instruct "$root/4bit"
    KILN_SMOLLM2="$root/4bit" cargo test --locked --release -p kiln-gpu --lib a_real_model -- --nocapture
    rm -r "$root"
}

# Installs the committed tree as a user would, and asks it a question from elsewhere.
installed() {
    local root
    root=$(mktemp -d)
    cargo install --locked --git "file://$PWD" --root "$root" kiln-cli
    (cd "$root" && bin/kiln run HuggingFaceTB/SmolLM2-135M-Instruct \
        "What is the capital of France?" --temperature 0 | grep Paris)
    rm -r "$root"
}

stages=("$@")
((${#stages[@]})) || stages=(parity agents soak gpu cases metal installed)
for stage in "${stages[@]}"; do
    echo "== $stage"
    "$stage"
done
