name: CI

on:
  push:
    branches: [main]
  pull_request:

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the CPU build of torch
        run: |
          python -m venv .venv
          .venv/bin/pip install uv
          .venv/bin/uv pip install --torch-backend cpu --constraint constraints.txt torch
      - run: bash .ci/run

  # To explore your own trainer, copy this job, install hangsim from its git URL, and change the command.
  explore:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install hangsim, with the CPU build of torch
        run: |
          pip install uv
          uv pip install --system --torch-backend cpu --constraint constraints.txt '.[torch]'
      - run: hangsim doctor
      - name: Explore this runner's share of the trials
        run: >
          hangsim explore --shard ${{ matrix.shard }}/3 --fake-gpus 2 --same '{dir}/model.pt'
          --html explore.html
          -- torchrun --nproc-per-node=2 --max-restarts=1 examples/trainer.py --out '{dir}'
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: explore-${{ matrix.shard }}
          path: explore.html
