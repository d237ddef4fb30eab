"""What happened in a failed job, from its logs and Flight Recorder dumps.

`reader` takes the input through these layers, each of which imports only those before it:

1. `sources` opens files and archives, `operations` names calls, and `result` is what is found.
2. `logs` finds the catalogue's messages; `dumps` finds the call on which the ranks part.
3. `reconstruction` settles which error was first, who wrote it, and who was in which call.
4. `blame` names the culprits; `wording` says what happened and what to try.

May import the rest of `diagnosis`, and `scenarios`.
"""

from .reader import diagnose
from .result import Diagnosis, Evidence

__all__ = ["Diagnosis", "Evidence", "diagnose"]
