"""Finds the C library, and says how a process comes to load it."""

import os
from collections.abc import Mapping
from pathlib import Path

PATH = Path(__file__).resolve().with_name("preload.abi3.so")
#: Only a clone has it.
SOURCE = PATH.with_name("preload.c")


def is_out_of_date() -> bool:
    return SOURCE.exists() and not (
        PATH.exists() and PATH.stat().st_mtime >= SOURCE.stat().st_mtime
    )


def variables(env: Mapping[str, str]) -> dict[str, str]:
    """The library goes after those that the job preloads itself, since some must be first."""

    def extended(name: str, entry: object) -> dict[str, str]:
        return {name: os.pathsep.join(filter(None, [env.get(name), str(entry)]))}

    if " " not in str(PATH):
        return extended("LD_PRELOAD", PATH)
    # LD_PRELOAD is split at spaces too.
    return extended("LD_PRELOAD", PATH.name) | extended("LD_LIBRARY_PATH", PATH.parent)
