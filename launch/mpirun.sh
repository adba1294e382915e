#!/usr/bin/env bash
# Loads a checkpoint under mpirun, with one rank for each visible GPU unless told otherwise.
#
#   launch/mpirun.sh Llama-3.1-70B/ --config configs/jobs/tensor-parallel.json
#   launch/mpirun.sh -np 16 --hostfile hosts -- Llama-3.1-70B/ --config configs/jobs/replicas.json
#   launch/mpirun.sh doctor Llama-3.1-70B/
#
# It runs $TPLOAD, else the build beside this script, else the tpload on the PATH.
set -euo pipefail

if (($# == 0)) || [[ $1 == -h || $1 == --help ]]; then
  echo "usage: launch/mpirun.sh [MPIRUN OPTIONS --] [doctor] CKPT [OPTIONS]" >&2
  exit $(($# == 0 ? 2 : 0))
fi

count_gpus() {
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[0-9GM]' || true
  else
    nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true
  fi
}

gpus=$(count_gpus)
placement=(-np $((gpus > 0 ? gpus : 1)))
for ((i = 1; i <= $#; i++)); do
  if [[ ${!i} == -- ]]; then
    placement=("${@:1:i-1}")
    shift "$i"
    break
  fi
done
[[ ${1:-} == doctor ]] || set -- load "$@"

root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
tpload=${TPLOAD:-$(PATH=$root/build:$PATH command -v tpload)} ||
  { echo "no tpload found: run launch/setup.sh, or set TPLOAD to its path" >&2 && exit 2; }

# mpirun would bind a rank to a single core. Unbound, its readers move next to its GPU.
exec mpirun --bind-to none "${placement[@]}" "$tpload" "$@"
