#!/usr/bin/env bash
# Train on several machines without a scheduler. Run it on each, with that machine's NODE_RANK:
#   NNODES=8 NODE_RANK=0 MASTER_ADDR=node0 launch/multinode.sh run.toml [--section.key value ...]
set -euo pipefail

exec tst train "${1:?usage: multinode.sh run.toml [flags]}" "${@:2}" \
    --nnodes "${NNODES:?the number of machines}" \
    --node-rank "${NODE_RANK:?the number of this machine, from 0}" \
    --master "${MASTER_ADDR:?the address of machine 0}:${MASTER_PORT:-29500}"
