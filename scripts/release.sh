#!/usr/bin/env bash
# Builds dist/edic-VERSION-TARGET.tar.gz: both programs, with the bundle built in, and the manual.
set -euo pipefail
cd "$(dirname "$0")/.."

cargo build --release --locked --workspace
built=${CARGO_TARGET_DIR:-target}/release
name=edic-$("$built/edic" --version | cut -d' ' -f2)-$(rustc --print host-tuple)
rm -rf "dist/$name"
mkdir -p "dist/$name/models"
for program in edic edic-train; do
  strip -o "dist/$name/$program" "$built/$program"
done
cp -R README.md CHANGELOG.md LICENSE docs proto "dist/$name"
cp models/README.md "dist/$name/models"
tar -czf "dist/$name.tar.gz" -C dist "$name"
rm -r "dist/$name"
echo "dist/$name.tar.gz"
