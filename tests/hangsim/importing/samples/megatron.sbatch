#!/bin/bash
#SBATCH -J gpt
#SBATCH -N 16              # nodes
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:a100:8
#SBATCH -t 1-12:00:00
##SBATCH --nodes=2

source ~/envs/gpt/bin/activate
export TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=900
export NCCL_DEBUG=WARN
GPUS=$SLURM_GPUS_ON_NODE
MASTER=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
TP=4
PP=$((SLURM_NNODES / 4))

LAUNCHER="python -u -m torch.distributed.run \
    --nnodes $SLURM_NNODES \
    --nproc_per_node $GPUS \
    --node_rank \$SLURM_PROCID \
    --rdzv_backend c10d --rdzv_endpoint $MASTER:29500 \
    --rdzv_conf join_timeout=1200 \
    --max-restarts=2"
MODEL=(
    --tensor-model-parallel-size $TP
    --pipeline-model-parallel-size "$PP"  # stages
    --micro-batch-size 2 --global-batch-size 128
    --distributed-timeout-minutes 20
)
python tools/check_data.py
srun -l --kill-on-bad-exit=1 -W 60 bash -c "$LAUNCHER pretrain_gpt.py ${MODEL[*]}" 2>&1 | tee log
