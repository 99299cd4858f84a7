#!/usr/bin/env bash
# Train under SLURM, saving before the time limit or a preemption, and requeueing until the run is done.
# Submit it from the environment in which `tst` is installed, in a folder that all nodes share:
#   sbatch --nodes 8 --gpus-per-node 8 --time 24:00:00 launch/slurm.sbatch run.toml [--section.key value ...]
# Flags given to sbatch replace those below. --signal says how many seconds a step and a save may take.
#SBATCH --job-name=tst
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
set -euo pipefail
: "${1:?usage: sbatch slurm.sbatch run.toml [flags]}"

export TST_STOP_FILE="$PWD/.tst-stop-$SLURM_JOB_ID"
rm -f "$TST_STOP_FILE"
warned=false
trap 'warned=true; touch "$TST_STOP_FILE"' USR1 TERM

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
master="${hosts%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))"
# shellcheck disable=SC2016  # each node expands its own number
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    bash -c 'exec tst train "$@" --node-rank "$SLURM_NODEID"' tst \
    "$@" --nnodes "$SLURM_JOB_NUM_NODES" --master "$master" &
training=$!

# A signal cuts `wait` short, while the run is still saving.
while kill -0 "$training" 2>/dev/null; do wait "$training" || true; done
status=0
wait "$training" || status=$?
rm -f "$TST_STOP_FILE"

# A preemption signals only `tst train`. scancel signals this script too, but its job is no longer running.
read -r state preempted < <(squeue --noheader --jobs "$SLURM_JOB_ID" --Format State,PreemptTime)
if [[ $state == RUNNING ]] && { $warned || [[ $preempted == [0-9]* ]]; }; then
    echo "Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
