import pytest

from hangsim import load
from hangsim.importing import import_files


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports a script, and files given as name=text. Returns the scenario and the rest."""
    monkeypatch.chdir(tmp_path)

    def run(script=None, into=None, **files):
        files = {name.replace("_", "."): text for name, text in files.items()}
        files = ({"job.sbatch": f"#!/bin/bash\n{script}\n"} if script else {}) | files
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        result = import_files(list(files), "job", into)
        return load(result.data), result

    return run
