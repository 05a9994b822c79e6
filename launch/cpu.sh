#!/usr/bin/env bash
# Several CPU processes through Accelerate:  launch/cpu.sh 2 recipes/lm.py FLAGS...
set -euo pipefail

if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 PROCESSES RECIPE [FLAGS...]" >&2
    exit 2
fi
processes=$1
shift

# The one on the PATH, or else that of the environment which `make` set up.
accelerate=$(command -v accelerate || echo "${VENV:-$(dirname "$0")/../.venv}/bin/accelerate")
common=(--num_processes "$processes" --num_machines 1)
if [[ $processes == 1 ]]; then
    exec "$accelerate" launch --cpu "${common[@]}" "$@"
fi

# `--cpu --num_processes N` starts one process. `--multi_gpu` starts N, and the variable keeps them on the CPU.
export ACCELERATE_USE_CPU=1
port=${MASTER_PORT:-$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')}
exec "$accelerate" launch --multi_gpu "${common[@]}" --main_process_port "$port" "$@"
