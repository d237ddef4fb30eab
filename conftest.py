import os

# torch asks DNS for the name of each connection to its store, on loopback too. This keeps those
# questions from being sent, in the launchers and scripts that tests start as they are.
os.environ["RES_OPTIONS"] = "attempts:0"
# Every job inherits these, so no framework calls home.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled")
