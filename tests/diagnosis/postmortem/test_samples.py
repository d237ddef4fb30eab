"""The sample logs and the measured runs' logs: as they are, and as they reach a bug report."""

import gzip
import json
import re
import textwrap
from itertools import zip_longest
from pathlib import Path

import pytest

from hangsim.diagnosis.postmortem import diagnose

SAMPLES = Path(__file__).parents[1] / "samples" / "logs"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
MEASURED = sorted((Path(__file__).parents[2] / "conformance" / "measured").glob("*/*/logs"))
# In these the culprit speaks just as the victims do, or the victims could all be the late ones.
CANNOT_TELL = {"gloo/both-recv", "gloo/rank0-late-to-init", "gloo/rank2-slow-load"}
CANNOT_TELL |= {"nccl/rank0-late-to-init"}
OTHER = "shard " * 167 + "\n"
BAR = "\rEpoch 3:  41%|████▏     | 412/1000 [12:03<17:12,  1.76s/it, loss=2.31]"


def case(folder):
    return f"{folder.parents[1].name}/{folder.parent.name}"


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


def prefixed(prefix):
    return each_line(lambda line: prefix + line)


def cut_every(width):
    return each_line(
        lambda line: "\n".join(line[i : i + width] for i in range(0, len(line), width))
    )


def wrapped_to(width):
    return each_line(lambda line: textwrap.fill(line, width, break_on_hyphens=False))


MANGLINGS = {
    "srun": prefixed(" 0: "),
    "pdsh": prefixed("10.0.3.17: "),
    "ray": prefixed("\x1b[36m(RayTrainWorker pid=4711, ip=10.0.3.17)\x1b[0m "),
    "kubectl": prefixed("[pod/train-worker-0/pytorch] 2025-03-01T10:15:02.123456789Z "),
    "containerd": prefixed("2025-03-01T10:15:02.123456789Z stderr F "),
    "compose": prefixed("trainer-1  | "),
    "quoted": prefixed("> "),
    "unknown prefix": prefixed("Mar 01 10:15:02 gpu-a launch.sh[811] "),
    "json lines": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "html": lambda text: text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"),
    "coloured words": lambda text: re.sub(r"\d+|Error|timeout", "\x1b[1;31m\\g<0>\x1b[0m", text),
    "colours without escapes": each_line(lambda line: f"[31m{line}[0m"),
    "bar before each line": each_line(lambda line: BAR + line),
    "bar inside each line": each_line(lambda line: line[:75] + BAR + line[75:]),
    "newlines lost": lambda text: text.replace("\n", " "),
    "newlines dropped": lambda text: text.replace("\n", ""),
    "cut at 80": cut_every(80),
    "cut at 61, then srun": lambda text: prefixed("0: ")(cut_every(61)(text)),
    "wrapped to 72": wrapped_to(72),
    "wrapped to 120": wrapped_to(120),
    "one paragraph": lambda text: textwrap.fill(text, 100, break_on_hyphens=False),
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "indented": prefixed("    "),
    "smart quotes": lambda text: text.replace("'", "\u2019").replace('"', "\u201d"),
    "hard spaces": lambda text: text.replace(" ", "\xa0"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without bom": lambda text: text.encode("utf-16-be"),
    "stray bytes": lambda text: b"\0" * 5000 + text.encode().replace(b"e", b"e\xff"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "after much else": lambda text: OTHER * 130 + text + OTHER * 140,
}


def joined(folder):
    return "".join(path.read_text(encoding="utf-8") for path in sorted(folder.iterdir()))


def as_bytes(mangled):
    return mangled if isinstance(mangled, bytes) else mangled.encode()


@pytest.mark.parametrize("name", EXPECTED)
def test_sample_gets_what_its_label_says(name):
    diagnosis = diagnose(SAMPLES / name)
    labelled = {key: value for key, value in EXPECTED[name].items() if value is not None}
    assert {key: getattr(diagnosis, key) for key in labelled} == labelled
    assert diagnosis.culprits == labelled.get("culprits", [])
    assert diagnosis.evidence
    assert diagnosis.next_steps


@pytest.mark.parametrize("folder", MEASURED, ids=case)
def test_measured_run_gets_its_symptom_and_no_wrong_culprit(folder, diagnosed):
    observed = json.loads((folder.parent / "observed.json").read_text())
    for diagnosis in (diagnose(folder), diagnosed(joined(folder).encode())):
        assert diagnosis.symptom in observed["symptom"]
        assert set(diagnosis.culprits) <= set(observed["culprits"] or range(4))
    assert bool(diagnose(folder).culprits) == (case(folder) not in CANNOT_TELL)


@pytest.mark.parametrize("folder", MEASURED, ids=case)
def test_ranks_that_write_in_turn_read_as_their_own_files_do(folder, diagnosed):
    files = [path.read_text(encoding="utf-8").splitlines() for path in sorted(folder.glob("rank*"))]
    turns = [line for lines in zip_longest(*files) for line in lines if line is not None]
    launcher = [path.read_text() for path in folder.glob("launcher.log")]
    observed = json.loads((folder.parent / "observed.json").read_text())
    diagnosis = diagnosed(*turns, *launcher)
    assert diagnosis.symptom in observed["symptom"]
    assert set(diagnosis.culprits) <= set(observed["culprits"] or range(4))


@pytest.mark.parametrize("mangling", MANGLINGS)
def test_mangled_log_reads_as_the_clean_one(mangling, diagnosed):
    texts = {name: (SAMPLES / name).read_text(encoding="utf-8") for name in EXPECTED}
    texts |= {case(folder): joined(folder) for folder in MEASURED[::4]}
    facts = ("symptom", "culprits", "timeout_s", "seq")
    for name, text in texts.items():
        clean = diagnosed(text.encode())
        mangled = diagnosed(as_bytes(MANGLINGS[mangling](text)))
        assert [getattr(mangled, key) for key in facts] == [getattr(clean, key) for key in facts], (
            name
        )


def test_evidence_gives_the_file_and_line_that_hold_it():
    folder = next(folder for folder in MEASURED if case(folder) == "nccl/rank2-hangs")
    first, behind = diagnose(folder).evidence
    assert (Path(behind.file).name, behind.line, behind.rank) == ("rank2.log", 2, 2)
    assert "Last enqueued NCCL work: 2" in behind.text
    assert first.text in Path(first.file).read_text().splitlines()[first.line - 1]
