#!/usr/bin/env bash
# Loads a checkpoint on whole nodes, with one rank for each GPU unless --ntasks-per-node says
# otherwise.
#
#   sbatch launch/many-nodes.sbatch Llama-3.1-70B/ --config configs/jobs/replicas.json
#   sbatch --nodes 8 --gpus-per-node 8 launch/many-nodes.sbatch Llama-3.1-405B/ --tp 8 --pp 8
#   sbatch --nodes 8 launch/many-nodes.sbatch doctor Llama-3.1-405B/
#
#SBATCH --job-name=tpload
#SBATCH --output=tpload-%j.out
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=30
set -euo pipefail

# sbatch runs a copy of this script, so Slurm is asked where the original lies.
script=$(squeue --noheader --jobs "${SLURM_JOB_ID:?submit this script with sbatch}" --format %o)
tpload=${TPLOAD:-$(PATH=$(dirname "${script%%.sbatch*}")/../build:$PWD/build:$PATH command -v tpload)} ||
  { echo "no tpload found: run launch/setup.sh, or set TPLOAD to its path" >&2 && exit 2; }
[[ ${1:-} == doctor ]] || set -- load "$@"

# A rank that is bound to one core starves its readers. Unbound, it moves them next to its GPU.
step=(--mpi=pmix --kill-on-bad-exit=1 --cpu-bind=none)
if [[ -z ${SLURM_NTASKS:-}${SLURM_NTASKS_PER_NODE:-} ]]; then
  per_node=${SLURM_GPUS_ON_NODE:-1}
  step+=(--ntasks $((per_node * SLURM_JOB_NUM_NODES)) --ntasks-per-node "$per_node")
fi
# Since 23.11, Slurm tells of --gpus-per-task only in SLURM_TRES_PER_TASK.
if [[ -v SLURM_GPUS_PER_TASK || ${SLURM_TRES_PER_TASK:-} == *gres[/:]gpu[:=]* ]]; then
  # NCCL may fail to connect ranks that cannot see each other's cards.
  step+=(--gpu-bind=none)
elif [[ -v SLURM_GPUS_ON_NODE && ! -v SLURM_GPUS_PER_NODE && ! -v SLURM_GPUS ]]; then
  # --exclusive gives the job all GPUs, but a step only those that were asked for.
  step+=(--gres "gpu:$SLURM_GPUS_ON_NODE")
fi
exec srun "${step[@]}" "$tpload" "$@"
