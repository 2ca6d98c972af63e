# Builds the archives for a version tag and attaches them to a draft release.
# This workflow has not been run yet; the script that it calls has, on Linux.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  archive:
    strategy:
      matrix:
        os: [macos-15, ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: scripts/package.sh
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist

  publish:
    needs: archive
    runs-on: ubuntu-22.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --generate-notes
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
