"""Has the processes that ranks have started write their stacks."""

import contextlib
import os
from pathlib import Path

from ..protocol import link
from ..protocol.plan import Plan


def force_stacks(plan: Plan) -> list[str]:
    """Returns the files that they will write them to.

    A worker keeps a file open that is named `PID.FD`, which shows that the pid is still its own.
    """
    asked = []
    for path in Path(plan.run_dir).glob(f"workers/{plan.host}-*/*.[0-9]*"):
        with contextlib.suppress(OSError):
            if path.samefile(f"/proc/{path.stem}/fd/{path.suffix[1:]}"):
                os.truncate(path, 0)
                link.force_stack(int(path.stem))
                asked.append(str(path))
    return asked
