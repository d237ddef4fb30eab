import random

import pytest
import torch

from hangsim.faultinject.exploring.trials.saved import SavedFile, difference


@pytest.fixture
def compare(tmp_path):
    def compared(one, other, tolerance=0.0):
        pair = []
        for name, content in (("a", one), ("b", other)):
            (folder := tmp_path / name).mkdir(exist_ok=True)
            content = content(folder) if callable(content) else content
            if isinstance(content, bytes):
                (folder / "file").write_bytes(content)
            else:
                torch.save(content, folder / "file")
            pair.append(SavedFile(folder / "file", folder))
        return difference(*pair, tolerance)

    return compared


def test_tensors_count_by_value_whatever_their_storage(compare):
    whole = torch.arange(12.0).reshape(3, 4)
    assert compare({"w": whole.T[1:], "n": 3}, {"n": 3, "w": whole.T[1:].contiguous()}) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64])
def test_difference_names_the_entry(compare, dtype):
    one, other = ({"model": {"w": torch.tensor([1, it], dtype=dtype)}} for it in (2, 3))
    assert compare(one, other).startswith("differs in model.w")


def test_rounding_is_allowed_only_if_asked_for(compare):
    one, other = torch.tensor([1.0, float("nan")]), torch.tensor([1.000001, float("nan")])
    assert compare(one, other)
    assert compare(one, other, 1e-5) is None


def test_the_trials_own_folder_is_no_difference(compare):
    assert compare(*[lambda folder: {"out": f"{folder}/x"}] * 2) is None
    assert compare(*[lambda folder: f"saved to {folder}\n".encode()] * 2) is None
    assert compare(b"loss 1\n", b"loss 1\r\n") == "has other bytes"


def test_file_that_is_cut_anywhere_is_a_difference_and_no_error(compare, tmp_path):
    state = {"w": torch.arange(64.0)}
    torch.save(state, tmp_path / "whole")
    whole = (tmp_path / "whole").read_bytes()
    for length in random.Random(0).sample(range(len(whole)), 50):
        assert compare(state, whole[:length]) == "cannot be read"


def test_reading_runs_nothing_that_a_file_names(compare, tmp_path):
    class Touching:
        def __init__(self, name):
            self.name = name

        def __reduce__(self):
            return open, (str(tmp_path / self.name), "w")

    assert compare(Touching("x"), Touching("y"))
    assert not (tmp_path / "x").exists()
