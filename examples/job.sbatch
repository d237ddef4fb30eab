#!/bin/bash
#SBATCH --nodes=4 --gres=gpu:8 --time=2-00:00:00
srun --kill-on-bad-exit=1 torchrun --nnodes $SLURM_NNODES --nproc-per-node ${GPUS:-8} \
    --rdzv-backend c10d train.py --ddp_timeout 7200
