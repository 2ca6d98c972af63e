#!/usr/bin/env bash
# Builds the release archive for this machine into a folder (dist by default), and prints its path.
set -euo pipefail
out=${1:-$(dirname "$0")/../dist}
mkdir -p "$out"
out=$(cd "$out" && pwd)
cd "$(dirname "$0")/.."

# KILN_BIN packs a binary that is already built.
binary=${KILN_BIN:-}
if [[ -z $binary ]]; then
    cargo build --locked --release --bin kiln >&2
    binary=${CARGO_TARGET_DIR:-target}/release/kiln
fi
version=$("$binary" --version | cut -d ' ' -f 2)
name="kiln-$version-$(rustc -vV | sed -n 's/^host: //p')"

staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
mkdir -p "$staging/$name/completions"
cp "$binary" "$staging/$name/kiln"
cp -R README.md LICENSE docs shapes "$staging/$name"
"$binary" completions bash >"$staging/$name/completions/kiln.bash"
"$binary" completions zsh >"$staging/$name/completions/_kiln"
"$binary" completions fish >"$staging/$name/completions/kiln.fish"

tar -czf "$out/$name.tar.gz" -C "$staging" "$name"
(cd "$out" && shasum -a 256 "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$out/$name.tar.gz"
