#!/usr/bin/env bash
# Builds both programs for CUDA, and packs them stripped in dist/edic-cuda.tar.xz. It needs no GPU.
# Without nvcc on PATH, micromamba installs conda-forge's CUDA 13.0 toolkit in CUDA_TOOLKIT (default: target/cuda-toolkit).
set -euo pipefail
cd "$(dirname "$0")/.."

# 80 is the A100, the first GPU with bf16. Later ones compile the same code when they load it.
export CUDA_COMPUTE_CAP=${CUDA_COMPUTE_CAP:-80}
target=${CARGO_TARGET_DIR:-target}

if ! command -v nvcc >/dev/null; then
  toolkit=${CUDA_TOOLKIT:-$PWD/target/cuda-toolkit}
  [ -x "$toolkit/bin/nvcc" ] || micromamba create --yes --quiet --prefix "$toolkit" --channel conda-forge \
    cuda-version=13.0 cuda-nvcc cuda-cudart-dev cuda-nvrtc-dev cuda-driver-dev libcublas-dev libcurand-dev
  libraries=$toolkit/targets/x86_64-linux/lib
  export PATH=$PATH:$toolkit/bin LIBRARY_PATH=$libraries:$libraries/stubs
fi

cargo build --release --locked --workspace --features edic/cuda,edic-train/cuda
mkdir -p dist "$target/cuda"
for program in edic edic-train; do
  strip -o "$target/cuda/$program" "$target/release/$program"
done
# The two share most of their bytes, which a dictionary larger than either stores once.
tar -c -C "$target/cuda" edic edic-train | xz --threads=1 --lzma2=preset=3,dict=128MiB >dist/edic-cuda.tar.xz
du -h dist/edic-cuda.tar.xz
