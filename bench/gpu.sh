#!/usr/bin/env bash
# Builds, tests and measures tpload on a machine with an NVIDIA GPU. See --help and docs/gpu-kit.md.
set -euo pipefail

python=python3
for candidate in python3 python; do
  if "$candidate" -c 'import importlib.util as u; exit(not u.find_spec("torch"))' 2>/dev/null; then
    python=$candidate
    break
  fi
done
exec "$python" "$(dirname "${BASH_SOURCE[0]}")/gpu.py" "$@"
