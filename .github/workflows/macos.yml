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
        run: cargo run --locked --release -- doctor --device gpu --metal-source metal
      - name: Run the tests
        if: ${{ !cancelled() }}
        run: cargo test --locked --release --no-fail-fast
        env:
          KILN_REQUIRE_GPU: "1"
      - name: Keep the Metal source of a failed run
        if: ${{ failure() }}
        uses: actions/upload-artifact@v4
        with:
          name: metal-source
          path: metal
