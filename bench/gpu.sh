#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: sets up, runs the tests labelled gpu, runs loads under
# compute-sanitizer, and then the benchmark. Arguments go to bench/run.py.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

say() { echo "gpu: $*"; }
fail() { say "$*" >&2 && exit 1; }

if ! cards=$(nvidia-smi --list-gpus 2>/dev/null) || [[ $cards != GPU* ]]; then
  fail "nvidia-smi lists no GPU; run this on a machine with an NVIDIA card and its driver"
fi
echo "$cards"
PATH+=":${CUDA_HOME:-/usr/local/cuda}/bin"
if ! command -v compute-sanitizer >/dev/null; then
  fail "compute-sanitizer is missing; install the whole CUDA toolkit, or set CUDA_HOME to it"
fi

launch/setup.sh --tests -DTPLOAD_WITH_CUDA=ON

# Otherwise every test would be skipped, and pass.
if ! .venv/bin/python -c 'import torch; torch.zeros(1, device="cuda")'; then
  fail "torch cannot use the GPU; check CUDA_VISIBLE_DEVICES, and that the driver suits torch's CUDA"
fi

# One test at a time: each rank holds a CUDA context, and ranks may share one card.
say "running the tests labelled gpu"
.venv/bin/python -m pytest -m gpu -k 'not compute_sanitizer'
say "running loads under compute-sanitizer"
.venv/bin/python -m pytest -m gpu -k compute_sanitizer
say "running the benchmark"
for package in fastsafetensors runai-model-streamer instanttensor; do
  .venv/bin/python -m pip install --quiet "$package" || say "going on without $package"
done
.venv/bin/python bench/run.py --device cuda "$@"
