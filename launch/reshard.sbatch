#!/usr/bin/env bash
# Writes a checkpoint in another sharding or format. It needs no GPU and little memory; more tasks
# and nodes only make it faster, and all of them must see OUT.
#
#   sbatch launch/reshard.sbatch Llama-3.1-70B/ llama-tp4/ --config configs/jobs/reshard-tp4.json
#   sbatch --nodes 4 --ntasks 8 launch/reshard.sbatch llama-tp4/ llama-hf/ --to hf
#
#SBATCH --job-name=tpload-reshard
#SBATCH --output=tpload-%j.out
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=4
#SBATCH --time=120
set -euo pipefail

# sbatch runs a copy of this script, so Slurm is asked where the original lies.
script=$(squeue --noheader --jobs "${SLURM_JOB_ID:?submit this script with sbatch}" --format %o)
tpload=${TPLOAD:-$(PATH=$(dirname "${script%%.sbatch*}")/../build:$PWD/build:$PATH command -v tpload)} ||
  { echo "no tpload found: run launch/setup.sh, or set TPLOAD to its path" >&2 && exit 2; }

# Since Slurm 22.05, srun does not take --cpus-per-task over from sbatch.
exec srun --mpi=pmix --kill-on-bad-exit=1 --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" \
  "$tpload" reshard "$@"
