#!/usr/bin/env bash
# One machine's share of a job, for slurm.sbatch and kubernetes.yaml:  launch/node.sh RECIPE [FLAGS...]
# RECIPE is a script, or a built-in name such as lm.
#
# Reads NODES, NODE_RANK, MASTER_ADDR, MASTER_PORT, PROCESSES_PER_NODE (default: one for each GPU), PYTHON,
# JOIN_SECONDS, the time that a node waits for the others to be scheduled, and SAVE_SECONDS, the time that the run has
# for saving after SIGTERM, SIGUSR1 or SIGHUP.
# Exits with 0 (finished, or stopped by its user), 75 (interrupted: start it again), 3 (diverged), 2 or 1 (failed).
set -uo pipefail

if [[ $# -lt 1 ]]; then
    echo "usage: $0 RECIPE [FLAGS...]" >&2
    exit 2
fi
[[ $1 == *.py ]] || set -- -m accel_trainer "$@"
python=${PYTHON:-python3}
processes=${PROCESSES_PER_NODE:-$("$python" -c 'import torch; print(max(1, torch.cuda.device_count()))')}

ACCEL_TRAINER_STATUS_FILE=$(mktemp)
export ACCEL_TRAINER_STATUS_FILE
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGUSR1,SIGHUP TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${SAVE_SECONDS:-240}
trap 'rm -f "$ACCEL_TRAINER_STATUS_FILE"' EXIT

set -m  # Its own process group, so that it gets each signal once, and from here.
"$python" -m torch.distributed.run --nnodes "${NODES:-1}" --node-rank "${NODE_RANK:-0}" --nproc-per-node "$processes" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" \
    --rdzv-conf "timeout=${JOIN_SECONDS:-86400}" "$@" </dev/null &
launcher=$!
set +m

signalled=
pass_on() {
    [[ -n $signalled ]] || kill "-$1" "$launcher" 2>/dev/null
    signalled=$1
}
trap 'pass_on TERM' TERM
trap 'pass_on USR1' USR1
trap 'pass_on INT' INT
trap 'pass_on HUP' HUP
while wait "$launcher"; status=$?; kill -0 "$launcher" 2>/dev/null; do :; done

if [[ -s $ACCEL_TRAINER_STATUS_FILE ]]; then
    exit "$(<"$ACCEL_TRAINER_STATUS_FILE")"
elif [[ -n $signalled && $signalled != INT ]]; then
    exit 75  # Before the run had begun, or before it could save. Its last checkpoint stands.
fi
exit $((status != 0))
