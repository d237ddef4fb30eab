#!/usr/bin/env bash
# The README's three examples, in a temporary folder.
set -euo pipefail
examples=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
ln -s "$examples" examples

heading() { printf '\n== %s\n\n' "$1"; }

heading "A GPU trainer that saves over its only checkpoint, on two fake GPUs"
# It exits 1 when it has a finding.
FLAWS=torn-checkpoint hangsim explore --fake-gpus 2 --faults torn_write --same '{dir}/model.pt' -o test_hangs.py \
    -- torchrun --nproc-per-node=2 --max-restarts=1 examples/trainer.py --out '{dir}' || [ $? = 1 ]

heading "The test that it wrote"
sed -n '/^def test_/,$p' test_hangs.py

heading "What failures cost a job on 1,024 GPUs"
hangsim review examples/pretraining.yaml | sed -n '1,/^Timeout /{/^Timeout /!p}'

heading "The culprit, from a failed job's logs"
hangsim simulate gpu-oom-then-timeout --logs logs >/dev/null
hangsim diagnose logs
