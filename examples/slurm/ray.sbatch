#!/bin/bash
# Usage: sbatch ray.sbatch INPUT -o OUTPUT --model MODEL [other flags of `onward run`]
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --no-kill

# A token for this run alone, which srun hands to every node.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
head=$(hostname):6379
ray start --head --port=6379 --include-dashboard=false --block &
ray=$!
# Without cgroups, Slurm would leave the head running, and the next run would find its port taken.
trap 'kill $ray; wait $ray' EXIT
for _ in $(seq 120); do
    ray health-check --address="$head" 2>/dev/null && break
    sleep 1
done

# One step for each node, so that a dead node takes no other with it. They join as the job runs.
for node in $(scontrol show hostnames); do
    if [ "$node" != "$SLURMD_NODENAME" ]; then
        srun --nodes=1 --ntasks=1 --nodelist="$node" ray start --address="$head" --block &
    fi
done

onward run "$@" --ray "$head" &
job=$!

# Before the time limit: commit, and queue again. After a pre-emption, Slurm does the queueing.
trap 'kill -USR1 $job; wait $job; kill $ray; wait $ray; scontrol requeue $SLURM_JOB_ID' USR1
# Slurm kills all that is left as soon as this script ends, so it must outlast the job.
trap 'kill $job; wait $job; exit' TERM
wait $job
