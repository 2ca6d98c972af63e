# This workflow has not been run yet: the project has had no Mac.
name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  metal:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - name: Self-test the kernels on Metal
        shell: bash
        run: |
          cargo run --locked --release -- doctor --device gpu --metal-source metal | tee report.txt
      - name: Say if the GPU is paravirtual
        if: ${{ !cancelled() }}
        run: |
          if grep -q Paravirtual report.txt; then
            echo "::notice::This runner's GPU is paravirtual. Its results say little about a real Mac's."
          fi
      - name: Compile every kernel variant with Apple's compiler
        if: ${{ !cancelled() }}
        run: cargo test --locked --release -p kiln-gpu --lib apples_compiler
      - name: Run the other tests
        if: ${{ !cancelled() }}
        run: cargo test --locked --release --no-fail-fast -- --skip apples_compiler
        env:
          KILN_REQUIRE_GPU: "1"
      - name: Keep the Metal source of a failed run
        if: ${{ failure() }}
        uses: actions/upload-artifact@v4
        with:
          name: metal-source
          path: metal
