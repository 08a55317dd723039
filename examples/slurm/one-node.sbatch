#!/bin/bash
# Usage: sbatch one-node.sbatch INPUT -o OUTPUT --model MODEL [other flags of `onward run`]
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

onward run "$@" &
job=$!

# Before the time limit: commit, and queue again. After a pre-emption, Slurm does the queueing.
trap 'kill -USR1 $job; wait $job; scontrol requeue $SLURM_JOB_ID' USR1
# Slurm kills all that is left as soon as this script ends, so it must outlast the job.
trap 'kill $job; wait $job; exit' TERM
wait $job
