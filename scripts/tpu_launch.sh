#!/usr/bin/env bash
# usage: scripts/tpu_launch.sh TPU_NAME ZONE COMMAND [flags]
# Runs `speculative COMMAND` on every host of a TPU VM that tpu_setup.sh has prepared.
set -euo pipefail
if (($# < 3)); then
  sed -n '2,3s/^# //p' "$0" >&2
  exit 1
fi
name=$1 zone=$2 command=("$3")
shift 3

hosts=$(gcloud compute tpus tpu-vm describe "$name" --zone="$zone" \
  --format='value(networkEndpoints.len())')
if ((hosts > 1)); then
  command+=(--coordinator=auto)
fi
exec gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all \
  --command="speculative/.venv/bin/speculative $(printf '%q ' "${command[@]}" "$@")"
