"""No input makes the readers fail in any way but a clear error."""

import contextlib
import io
import json
import os
import pickle
import re
import tempfile
import zipfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from hangsim.diagnosis.catalogue.signs import SIGNS
from hangsim.diagnosis.postmortem import Diagnosis, diagnose
from hangsim.diagnosis.postmortem.dumps import plaindata
from hangsim.scenarios import ScenarioError

SAMPLES = Path(__file__).parents[1] / "samples"
MEASURED = Path(__file__).parents[2] / "conformance" / "measured"
LINES = sorted(
    {
        line
        for path in (*SAMPLES.glob("logs/*.log"), *MEASURED.glob("*/*/logs/*"))
        for line in path.read_text(encoding="utf-8").splitlines()
        if re.search(r"Error|rank |Rank|exitcode|Traceback|c10d.py", line) and "frame #" not in line
    }
)
TEMPLATES = [phrase.template for sign in SIGNS for phrase in sign.phrases]
PICKLE = (SAMPLES / "flight-recorder" / "pickle" / "rank_0").read_bytes()
ENTRY = pickle.loads(PICKLE)["entries"][0]

quick = settings(
    max_examples=int(os.environ.get("HANGSIM_FUZZ_EXAMPLES", "100")),
    derandomize=True,
    deadline=None,
    database=None,
)
numbers = st.sampled_from(["0", "1", "2", "3", "7", "-1", "-9", "999999", "9" * 15, "9" * 5000])
values = numbers | st.sampled_from(["Killed", "SIGKILL", "recv", "0:30:00", "2:3", "OpType=SEND"])
plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


@st.composite
def damaged_lines(draw):
    """A real line or a phrase of the catalogue, with other numbers, cut or cut into."""
    if draw(st.booleans()):
        line = re.sub(r"\{\w+\}", lambda _: draw(values), draw(st.sampled_from(TEMPLATES)))
        line = draw(st.sampled_from(["", "[rank1]: ", "[rank2]: RuntimeError: ", "3: "])) + line
    else:
        line = draw(st.sampled_from(LINES))
        if places := list(re.finditer(r"\d+", line)):
            place = draw(st.sampled_from(places))
            line = line[: place.start()] + draw(numbers) + line[place.end() :]
    cut = draw(st.integers(0, 3 * len(line)))
    return line[:cut] + draw(st.text(max_size=3)) + line[cut:] + draw(st.sampled_from("\n\n\r "))


def read(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return diagnose(Path(folder, name) for name in files)


def assert_sound(diagnosis):
    assert Diagnosis.model_validate_json(diagnosis.to_json()).culprits == diagnosis.culprits
    assert all(0 <= rank < diagnosis.world_size for rank in diagnosis.culprits)
    assert (diagnosis.confidence == "none") == (not diagnosis.culprits)
    assert diagnosis.evidence or diagnosis.symptom is None


@quick
@given(st.lists(damaged_lines(), max_size=10), st.sampled_from(["job.out", "rank1.log"]))
def test_any_text_gets_a_diagnosis(lines, name):
    diagnosis = read({name: ("log\n" + "".join(lines)).encode()})
    assert_sound(diagnosis)
    assert not any(re.search(r"[\x00-\x1f\x7f-\x9f]", each.text) for each in diagnosis.evidence)


@quick
@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b"\x80\x02", b'{"entries":']), st.binary())
def test_any_bytes_get_a_diagnosis_or_a_clear_error(start, rest):
    with contextlib.suppress(ScenarioError):
        assert_sound(read({"rank_0": start + rest}))


@quick
@given(st.integers(2, len(PICKLE)), st.binary(max_size=4), st.integers(0, 4))
def test_damaged_pickle_gets_a_diagnosis_or_a_clear_error(at, put, taken):
    with contextlib.suppress(ScenarioError):
        assert_sound(read({"rank_0": PICKLE[:at] + put + PICKLE[at + taken :], "rank_1": PICKLE}))


@quick
@given(st.sampled_from(sorted(ENTRY)), plain, plain, st.sampled_from([pickle.dumps, json.dumps]))
def test_dump_with_any_values_gets_a_diagnosis_or_a_clear_error(key, value, ranks, dumps):
    dump = dumps({"entries": [ENTRY | {key: value}], "pg_config": {"0": {"ranks": ranks}}})
    with contextlib.suppress(ScenarioError):
        content = dump if isinstance(dump, bytes) else dump.encode()
        assert_sound(read({"rank_0": content, "rank_1": PICKLE}))


@quick
@given(
    st.sampled_from(
        [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
    ),
    st.text(min_size=1, max_size=6),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=4),
)
def test_damaged_zip_gets_a_diagnosis_or_a_clear_error(method, name, changes):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for member in ("run/rank1.log", f"run/{name}"):
            archive.writestr(zipfile.ZipInfo(member), "RuntimeError: CUDA out of memory.", method)
    content = bytearray(packed.getvalue())
    for at, byte in changes:
        content[at % len(content)] = byte
    with contextlib.suppress(*[ScenarioError] * bool(changes)):
        diagnosis = read({"logs.zip": content})
        assert_sound(diagnosis)
        assert changes or diagnosis.culprits == [1]


@quick
@given(plain, st.integers(2, 5))
def test_plain_data_is_read_as_pickle_wrote_it(value, protocol):
    content = [value, (value, value)]
    assert plaindata.loads(pickle.dumps(content, protocol)) == content
