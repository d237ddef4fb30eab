"""What the jobs share. TIMEOUT_S sets their groups' timeout; HEALTHY=1 leaves their trouble out."""

import os
import time
from datetime import timedelta

RANK, LOCAL_RANK = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
TIMEOUT = timedelta(seconds=float(os.environ.get("TIMEOUT_S", 600)))


def say(text):
    os.write(1, f"\nSAY {RANK} {time.time():.2f} {text}\n".encode())


def troubled(rank):
    return rank == RANK and not os.environ.get("HEALTHY")


def hang_if(rank, now=True):
    if now and troubled(rank):
        say("hangs")
        time.sleep(1e6)
