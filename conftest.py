import os

# torch asks DNS for the name of each connection to its store, on loopback too. This keeps those
# questions from being sent, in the launchers and scripts that tests start as they are.
os.environ["RES_OPTIONS"] = "attempts:0"
