#!/bin/bash
# One shard of a job for each task of a SLURM array:
#
#     sbatch --array=0-7 --gpus=1 examples/array.sbatch 8 run prompts/ -o results
#
# The first argument is the number of shards, and the rest is batchgen's command line. The number does not come from
# the array's size, so that a later array can hold just the shards that are unfinished.
#
#SBATCH --job-name=batchgen
#SBATCH --time=04:00:00
#SBATCH --cpus-per-task=4
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
task=${SLURM_ARRAY_TASK_ID:?submit this script with sbatch --array}
shards=${1:?give the number of shards, and then the arguments for batchgen}
shift

# In the background, because bash runs no trap while it waits for a command in the foreground.
batchgen "$@" --shard "$task/$shards" &
pid=$!
cancelled=false
trap 'kill -USR1 $pid' USR1
trap 'cancelled=true; kill -TERM $pid' TERM

# A trap ends `wait` early. Once the process has gone, a last `wait` gives its exit code.
while kill -0 $pid 2>/dev/null; do wait $pid; done
wait $pid
code=$?

# SIGTERM comes from scancel, which a requeue would undo, or from a preemption, after which SLURM itself decides.
if [[ $code == 75 && $cancelled == false ]]; then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$task" # the array's id alone would requeue every task
fi
exit $code
