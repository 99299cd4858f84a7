#!/usr/bin/env bash
# Train under SLURM, saving before the time limit or a preemption, and requeueing until the work is done.
# Submit it from the environment in which `tst` is installed, in a folder that all nodes share:
#   sbatch --nodes 8 --gpus-per-node 8 --time 24:00:00 slurm.sbatch run.toml [--section.key value ...]
# Flags given to sbatch replace those below. --signal says how many seconds a step and a save may take.
#SBATCH --job-name=tst
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
set -euo pipefail
trap '' USR1  # or a warning that comes while Python starts would kill it
unset SLURM_STEP_NUM_TASKS  # a job submitted from an srun shell has inherited it
exec tst slurm "$@"
