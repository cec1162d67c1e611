#!/usr/bin/env bash
# With bubblenet's environment active: sbatch slurm.sh CONFIG --data PATH --out DIR --minutes 110
# The arguments are those of `bubblenet run`. A requeued job resumes the run.
#SBATCH --job-name=bubblenet
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=4
#SBATCH --time=02:00:00
#SBATCH --requeue
set -euo pipefail

# Other users share these nodes, so each job gets its own token and port.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0
port=$((20000 + SLURM_JOB_ID % 10000))
address=$(hostname):$port
# By default, Ray counts all of the host's CPUs.
node_options=(--num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" --block)

# `ray stop` would also kill your other jobs on these nodes.
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

ray start --head --port="$port" --include-dashboard=false --temp-dir="/tmp/ray-$SLURM_JOB_ID" \
  "${node_options[@]}" &
for _ in {1..60}; do
  if ray health-check --address="$address" &>/dev/null; then break; fi
  sleep 2
done

worker_node_count=$((SLURM_JOB_NUM_NODES - 1))
if ((worker_node_count)); then
  srun --nodes=$worker_node_count --ntasks=$worker_node_count --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    --exclude="$SLURMD_NODENAME" ray start --address="$address" "${node_options[@]}" &
fi

# Wait for all nodes, because the run is sized for those that have joined when it starts.
python - "$address" "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys, time, ray
ray.init(sys.argv[1], logging_level="error")
deadline = time.monotonic() + 300
while len(ray.nodes()) < int(sys.argv[2]) and time.monotonic() < deadline:
    time.sleep(1)
PYTHON

bubblenet run --address "$address" "$@"
