"""Errors in the stack's own words, for the failures that hangsim has to imitate."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, field

#: What torch says when it is asked for CUDA that it does not have.
NO_CUDA = re.compile(
    r"not compiled with CUDA|No CUDA GPUs are available|Found no NVIDIA driver|'_cuda_\w+'"
    r"|dummy base class|(?:attribute|name) 'ProcessGroupNCCL'|from the '\w*CUDA' backend"
    r"|not linked with support for cuda|without ATen_cuda"
)


@dataclass(frozen=True)
class Wording:
    """The messages of the torch release that a job is to fail like."""

    #: The exception's class and the template, by each message's name in diagnosis's catalogue.
    formats: dict[str, tuple[str | None, str]] = field(default_factory=dict)
    #: What CUDA calls each kind of error.
    cuda_errors: dict[str, str] = field(default_factory=dict)

    def text(self, name: str, /, **fields: object) -> str:
        """Empty if the release has no such message."""
        return self.formats[name][1].format(**fields) if name in self.formats else ""

    def exception(self, name: str, /, **fields: object) -> Exception:
        module, _, name_in_it = (self.formats[name][0] or "RuntimeError").rpartition(".")
        # The installed torch may be older than the one imitated, and lack the class.
        kind = getattr(sys.modules[module or "builtins"], name_in_it, RuntimeError)
        error: Exception = kind(self.text(name, **fields))
        return error
