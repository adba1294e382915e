#!/usr/bin/env bash
# Sets up, writes a small checkpoint in 2 shards, loads it on 3 ranks and checks every bit.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh

ranks=3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

device=$(.venv/bin/python examples/quickstart.py device $ranks)
.venv/bin/python examples/quickstart.py write "$work/checkpoint"
build/tpload inspect "$work/checkpoint"

# Open MPI refuses root, and more ranks than cores, unless told otherwise.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
load=(mpirun --oversubscribe --bind-to none -np "$ranks"
  build/tpload load "$work/checkpoint" --device "$device" --save "$work/loaded")
echo "quickstart: ${load[*]}"
"${load[@]}"

.venv/bin/python examples/quickstart.py check "$work/loaded" $ranks
