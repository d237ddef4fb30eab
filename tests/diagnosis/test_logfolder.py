"""A folder of logs holds one run's, and whatever else the user keeps there."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from hangsim.diagnosis.logfolder import LogFolder
from hangsim.scenarios import ScenarioError

LARGE = {"rank0.log": [b"a"], "rank1.log": [b"b", b"c"], "rank2.log": [], "launcher.log": [b"d"]}


@pytest.fixture
def folder(tmp_path):
    LogFolder(tmp_path / "logs").write(LARGE)
    return tmp_path / "logs"


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def test_smaller_job_leaves_only_its_logs_beside_the_users_files(folder):
    (folder / "train.log").write_bytes(b"mine")
    os.link(folder / "rank0.log", folder / "kept.txt")

    LogFolder(folder).check()
    assert LogFolder(folder).write({"rank0.log": [b"new"]}) == []

    assert visible(folder) == {"rank0.log": b"new", "train.log": b"mine", "kept.txt": b"a"}
    assert {path.name for path in folder.glob("*.log")} == {"rank0.log", "train.log"}


def test_folder_is_still_known_as_a_copy_and_through_a_link(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "copy")
    os.symlink("copy", tmp_path / "link")
    LogFolder(tmp_path / "link").check()


def link_to(target):
    def change(log):
        log.rename(log.with_name("moved"))
        log.symlink_to(target)

    return change


@pytest.mark.parametrize(
    "change",
    [
        lambda log: log.write_bytes(b"xy"),
        lambda log: log.write_bytes(log.read_bytes() + b" and my notes"),
        link_to("moved"),
        link_to("nowhere"),
        lambda log: log.unlink() or log.mkdir(),
    ],
    ids=["replaced", "appended to", "linked", "dangling", "a folder"],
)
def test_log_that_was_changed_is_the_users(folder, change):
    change(log := folder / "rank1.log")
    before = log.lstat()

    with pytest.raises(ScenarioError, match=r"rank1\.log as it is now\. Name another folder"):
        LogFolder(folder).check()
    assert LogFolder(folder).write(LARGE) == ["rank1.log"]
    assert (log.lstat().st_ino, log.lstat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_file_in_the_manifests_place_is_left_alone(tmp_path):
    (tmp_path / ".hangsim-logs").write_text("mine")
    for act in (LogFolder(tmp_path).check, LogFolder(tmp_path).clear):
        with pytest.raises(ScenarioError, match=r"\.hangsim-logs"):
            act()
    assert (tmp_path / ".hangsim-logs").read_text() == "mine"


def test_writer_that_is_killed_leaves_one_runs_logs_and_a_usable_folder(folder):
    def cut_short():
        yield b"half"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        LogFolder(folder).write({"rank0.log": [b"new"], "rank1.log": cut_short()})
    assert visible(folder) == {"rank0.log": b"new"}

    LogFolder(folder).check()
    assert LogFolder(folder).write(LARGE) == []


def test_nodes_write_to_one_folder_at_once(tmp_path):
    def node(number):
        LogFolder(tmp_path).check()
        return LogFolder(tmp_path).write({f"rank{r}.log": [bytes([number])] for r in range(8)})

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(node, range(64))) == [[]] * 64
    assert len(visible(tmp_path)) == 8
    assert len(set(visible(tmp_path).values())) == 1
