#!/bin/bash
# Your own Slurm job, with the same save, requeue and retries as `hftrain submit`. Copy it and edit the resources.
# With hftrain's environment active:
#
#   sbatch scripts/train.sbatch model.name=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl output_dir=runs/a
#
#SBATCH --job-name=hftrain
#SBATCH --nodes=1
##SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#
# Keep these. The number after the @ is the seconds that one step and one save may take.
#SBATCH --ntasks-per-node=1
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

srun --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m hftrain.cluster "$@"
