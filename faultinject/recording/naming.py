"""Names for steps, and the job's framework, from the stacks that its ranks were seen in."""

import re
from collections.abc import Sequence

from hangsim.scenarios.pytorch.frameworks import FRAMEWORKS

from ..evidence.stacks import CodeFolders, Frame, is_installed, own_frames, without_hangsim

_SAYS_NOTHING = ("main", "run", "launch", "inner", "decorate_context")

_ONLY_COMMUNICATES = re.compile(r"barrier|broadcast|reduce|gather|scatter|sync|^(send|recv|open)$")


def function_in(stack: Sequence[Frame], folders: CodeFolders) -> str | None:
    """The innermost of the user's functions. In `main`, what the script has called from there."""
    stack = without_hangsim(stack, folders)
    own = own_frames(stack, folders)
    if named := caller_in(stack, folders):
        return named
    called = stack[: stack.index(own[0])] if own else stack
    if any(frame.file.startswith("<frozen importlib") for frame in called):
        return "imports"
    libraries = (frame for frame in reversed(called) if is_installed(frame))
    return next((frame.function for frame in libraries if _is_telling(frame.function)), None)


def caller_in(stack: Sequence[Frame], folders: CodeFolders) -> str | None:
    """The innermost of the user's functions, if that is not `main`."""
    own = own_frames(without_hangsim(stack, folders), folders)
    return next((frame.function for frame in own if _is_telling(frame.function)), None)


def before(site: Sequence[Frame], folders: CodeFolders) -> str | None:
    """For the work before a call that a framework makes, such as `before_save_checkpoint`."""
    names = [
        frame.function.strip("_")
        for frame in without_hangsim(site, folders)
        if is_installed(frame) and "/torch/" not in frame.file and frame.function[:2] != "__"
    ]
    last = max((at for at, name in enumerate(names) if _ONLY_COMMUNICATES.search(name)), default=-1)
    # A script may call such a function itself.
    reasons = filter(_is_telling, [*names[last + 1 :], *reversed(names)])
    return next((f"before_{name}" for name in reasons), None)


def framework_in(stack: Sequence[Frame]) -> str | None:
    """The one that has called init."""
    for name, rules in FRAMEWORKS.items():
        if any(re.search(rules.init_file, frame.file) for frame in stack):
            return name
    return None


def is_background_save(stack: Sequence[Frame]) -> bool:
    """Whether it is the thread on which distributed checkpoint's `async_save` writes."""
    in_thread = bool(stack) and stack[-1].function == "_bootstrap" and "threading" in stack[-1].file
    return in_thread and any("/distributed/checkpoint/" in frame.file for frame in stack)


def _is_telling(name: str) -> bool:
    is_public = name.isidentifier() and not name.startswith("_")
    return is_public and name not in _SAYS_NOTHING and "wrap" not in name
