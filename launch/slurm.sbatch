#!/usr/bin/env bash
# From the checkout, with the environment active:
#   sbatch --nodes 2 --gpus-per-node 8 --time 4:00:00 launch/slurm.sbatch recipes/lm.py FLAGS...
# Five minutes before the time limit the run saves, and the job goes back into the queue. node.sh lists the variables;
# LAUNCH names its folder, if the job is submitted from elsewhere.
#SBATCH --job-name=accel-trainer
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

node=${LAUNCH:-$SLURM_SUBMIT_DIR/launch}/node.sh
if [[ $# -lt 1 || ! -x $node ]]; then
    echo "usage, from the checkout: sbatch [OPTIONS] launch/slurm.sbatch RECIPE [FLAGS...]" >&2
    exit 2
fi
# The last task of an array has the whole array's id as its own, which would reach its siblings too.
job=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
export NODES=$SLURM_JOB_NUM_NODES
export MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# A node that fails takes the others with it, or they would wait for it to join. Status 75 is no failure, and must not
# cut short another node's save. So srun sees 0 for it, and the first node, where this script runs, leaves its own here.
FIRST_STATUS=$(mktemp)
export FIRST_STATUS
trap 'rm -f "$FIRST_STATUS"' EXIT
# shellcheck disable=SC2016  # Each node expands its own variables.
on_each_node='
    trap : USR1 TERM INT HUP
    NODE_RANK=$SLURM_NODEID "$@"
    status=$?
    [[ $SLURM_NODEID != 0 ]] || echo $status >"$FIRST_STATUS"
    exit $((status == 75 ? 0 : status))'
srun --ntasks "$NODES" --cpu-bind none --kill-on-bad-exit=1 --wait "${SAVE_SECONDS:-240}" \
    bash -c "$on_each_node" node "$node" "$@" &
step=$!
cancelled=
trap 'scancel --signal USR1 "$job"' USR1  # That reaches the nodes' tasks, and not this script.
trap 'cancelled=yes' TERM                 # Slurm signals the tasks itself, and requeues a preempted job.
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done
first_status=$(<"$FIRST_STATUS")
if [[ $status == 0 || $first_status == [23] ]]; then
    status=${first_status:-1}
fi

if [[ $status == 75 && -z $cancelled && $(squeue --noheader --job "$job" --format %T) == RUNNING ]]; then
    echo "The run was interrupted, and goes back into the queue."
    scontrol requeue "$job"
fi
exit "$status"
