#!/usr/bin/env bash
# Loads a checkpoint on one whole node, with one rank for each GPU unless --ntasks says otherwise.
# It starts the ranks with mpirun, and so works where Slurm has no PMIx.
#
#   sbatch launch/one-node.sbatch Llama-3.1-70B/ --config configs/jobs/tensor-parallel.json
#   sbatch --partition gpu --gpus-per-node 8 launch/one-node.sbatch doctor Llama-3.1-70B/
#
#SBATCH --job-name=tpload
#SBATCH --output=tpload-%j.out
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=30
set -euo pipefail

# sbatch runs a copy of this script, so Slurm is asked where the original lies.
script=$(squeue --noheader --jobs "${SLURM_JOB_ID:?submit this script with sbatch}" --format %o)
tpload=${TPLOAD:-$(PATH=$(dirname "${script%%.sbatch*}")/../build:$PWD/build:$PATH command -v tpload)} ||
  { echo "no tpload found: run launch/setup.sh, or set TPLOAD to its path" >&2 && exit 2; }
[[ ${1:-} == doctor ]] || set -- load "$@"

ranks=${SLURM_NTASKS:-${SLURM_NTASKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}}
# mpirun counts Slurm's tasks as its slots, and would bind a rank to a single core.
exec mpirun -np "$ranks" --oversubscribe --bind-to none "$tpload" "$@"
