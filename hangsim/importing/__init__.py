"""Makes a scenario of the files that start a job. It runs none of them.

`shell/` works out a script's commands, a file for each kind of input puts what it says into
`Findings`, and `drafting` writes those out. May import `scenarios`.
"""

from .reader import Imported, import_files, is_job_file

__all__ = ["Imported", "import_files", "is_job_file"]
