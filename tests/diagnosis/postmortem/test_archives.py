"""Zip archives, and their limits."""

import gzip
import io
import zipfile
from pathlib import Path

import pytest

from hangsim.diagnosis.postmortem import diagnose, sources
from hangsim.scenarios import ScenarioError

OOM = b"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
DUMPS = Path(__file__).parents[1] / "samples" / "flight-recorder" / "pickle"


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def test_zip_is_read_as_the_folder_that_it_holds(tmp_path):
    files = {"run/rank2.log.gz": gzip.compress(OOM), "run/rank1.py": OOM, "__MACOSX/rank0.log": OOM}
    (tmp_path / "logs.ZIP").write_bytes(zipped(files))
    for path in (tmp_path, tmp_path / "logs.ZIP"):
        diagnosis = diagnose(path)
        assert diagnosis.culprits == [2]
        assert Path(diagnosis.evidence[0].file) == tmp_path / "logs.ZIP" / "run" / "rank2.log.gz"


def test_dumps_in_a_zip_are_known_by_their_names(diagnosed):
    files = {path.name: path.read_bytes() for path in DUMPS.iterdir()}
    assert diagnosed(zipped(files)).culprits == [2]


def test_member_that_needs_a_password_is_named(diagnosed):
    packed = bytearray(zipped({"job.log": OOM}))
    packed[packed.rindex(b"PK\x01\x02") + 8] |= 1
    with pytest.raises(ScenarioError, match=r"job\.log: cannot be read: .*password"):
        diagnosed(bytes(packed))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (zipped({"model/data.pkl": b"", "model/version": b"3"}), "a checkpoint"),
        (zipped({"job.log": OOM})[:60], "cut short"),
        (zipped({"train.py": OOM}), "holds no logs"),
    ],
    ids=["checkpoint", "cut", "code"],
)
def test_zip_without_logs_is_refused(diagnosed, content, problem):
    with pytest.raises(ScenarioError, match=problem):
        diagnosed(content)


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "packed again"])
def test_zip_that_unpacks_past_the_limit_is_refused(diagnosed, monkeypatch, pack):
    monkeypatch.setattr(sources, "MOST_UNPACKED_BYTES", 100_000)
    assert diagnosed(zipped({"job.log": pack(OOM.ljust(100_000))})).symptom == "oom"
    with pytest.raises(ScenarioError, match="which is the limit"):
        diagnosed(zipped({"job.log": pack(OOM.ljust(100_001))}))


def test_zipped_data_set_beside_the_logs_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MOST_FILES", 2)
    (tmp_path / "data.zip").write_bytes(zipped(dict.fromkeys("abc", OOM)))
    (tmp_path / "rank1.log").write_bytes(OOM)
    diagnosis = diagnose(tmp_path)
    assert (diagnosis.culprits, "data.zip" in diagnosis.notes[0]) == ([1], True)
