"""What can be named as input, and what is said when it cannot be read."""

import bz2
import gzip
import lzma
import os
import random

import pytest

from hangsim.diagnosis.postmortem import diagnose
from hangsim.scenarios import ScenarioError

OOM = b"[rank2]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_packed_log_is_known_by_its_content(pack, diagnosed):
    assert diagnosed(pack(OOM)).culprits == [2]


def test_archive_that_breaks_off_is_read_as_far_as_it_goes(diagnosed):
    packed = gzip.compress(OOM + random.Random(0).randbytes(100_000).hex().encode())
    diagnosis = diagnosed(packed[:50_000])
    assert diagnosis.culprits == [2]
    assert "breaks off" in diagnosis.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_beyond_ascii_is_quoted_as_written(encoding, diagnosed):
    log = "🚀 start\n" * 9000 + "[rank1]: ValueError: größe 上限\n"
    (evidence,) = diagnosed(log.encode(encoding)).evidence
    assert (evidence.line, evidence.text) == (9001, "ValueError: größe 上限")


@pytest.mark.parametrize("start", [b"caf\xe9\n", b"\xe2\x96\n", b"\0" * 5000, b"+/v8-+"])
@pytest.mark.parametrize("end", [b"", b" "])
def test_stray_bytes_do_not_make_a_log_another_encoding(start, end, diagnosed):
    assert diagnosed(start + OOM + end).culprits == [2]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_its_mark_keeps_its_colours_apart_and_its_world_size(encoding, diagnosed):
    diagnosis = diagnosed(f"world_size=8\n\x1b[1m\x1b[K{OOM.decode()}".encode(encoding))
    assert (diagnosis.culprits, diagnosis.world_size) == ([2], 8)


def test_empty_log_shows_no_failure(diagnosed):
    assert diagnosed(b"").symptom is None


def test_folder_is_read_to_any_depth_but_not_its_code_or_checkpoints(tmp_path):
    (tmp_path / "attempt_0" / "2").mkdir(parents=True)
    (tmp_path / "attempt_0" / "2" / "stderr.log").write_bytes(OOM)
    (tmp_path / "retry.py").write_text("[rank0]: RuntimeError: CUDA out of memory")
    (tmp_path / "weights").write_bytes(b"PK\x03\x04")
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "dump_request_0.pipe")
    diagnosis = diagnose(tmp_path)
    assert diagnosis.culprits == [2]
    assert "weights" in diagnosis.notes[0]


def test_progress_rises_to_one(tmp_path):
    (tmp_path / "job.out").write_bytes(b"loading\n" * 40_000)
    shares = []
    diagnose(tmp_path / "job.out", progress=shares.append)
    assert shares == sorted(shares)
    assert shares[0] < shares[-1] == 1


def test_bad_paths_are_refused_with_a_way_out(tmp_path):
    with pytest.raises(ScenarioError, match=r"gone\.log: no such file or folder\. Name a log"):
        diagnose(tmp_path / "gone.log")
    with pytest.raises(ScenarioError, match="holds no logs"):
        diagnose(tmp_path)
    with pytest.raises(ScenarioError, match="Nothing to read"):
        diagnose([])


@pytest.mark.parametrize(
    ("content", "problem"),
    [(b"\x89PNG\r\n", "this is a picture"), (b"\x1f\x8b\x08 not gzip at all", "cannot be read")],
)
def test_file_that_is_no_log_is_refused(content, problem, diagnosed):
    with pytest.raises(ScenarioError, match=problem):
        diagnosed(content)


@pytest.mark.parametrize("world_size", [0, -1, 2**21, "8"])
def test_impossible_world_size_is_refused(world_size, diagnosed):
    with pytest.raises(ScenarioError, match="--world-size"):
        diagnosed(OOM, world_size=world_size)
