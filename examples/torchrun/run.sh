#!/bin/sh
# Trains a tiny model on two local node workers, on CPUs. Needs `cohortq` and `torchrun` (pip install torch) on PATH.
set -eu
cd "$(dirname "$0")"
unset COHORTQ_URL COHORTQ_QUEUE
COHORTQ_HOME=$(mktemp -d)
export COHORTQ_HOME

nodes=
trap 'set +e; kill $nodes; wait; cohortq down --force; rm -rf "$COHORTQ_HOME"' EXIT
trap 'exit 130' INT TERM

cohortq up --no-node --detach
for name in n1 n2; do
    cohortq worker node --name $name --resources cpu=1 &
    nodes="$nodes $!"
done

# Both ranks start, or neither. Each is told its rank and where to meet, in the variables that torchrun reads.
cohortq run --nodes 2 -- torchrun train.py
