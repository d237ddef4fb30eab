"""Reading and writing block by block gives what numpy's own indexing does."""

import numpy as np
import pytest

from hangsim.simulator.time import blocks
from hangsim.simulator.time.arrays import across, uniform

SIZE = 2**17


def some_places(rng):
    """Blocks at equal distances: as they are, or spoilt in one of the ways that can be."""
    length = int(rng.choice([1, 2, 3, 8, 5000]))
    stride = length + int(rng.choice([0, 1, length, 7 * length]))
    starts = np.arange(rng.integers(50), SIZE - 100 - length, stride)
    places = (starts[:, None] + np.arange(length)).ravel()
    at = rng.integers(places.size - 1)
    match rng.integers(10):
        case 0:
            places[at] += 1
        case 1:
            places[[at, at + 1]] = places[[at + 1, at]]
        case 2:
            places = np.delete(places, at)
        case 3:
            places = places[::-1]
        case 4:
            places = places.reshape(-1, length)[:, rng.permutation(length)].ravel()
        case 5:
            places = places - 60
    return places


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int32, np.int64])
def test_cells_are_read_and_written_as_by_indexing(dtype):
    rng = np.random.default_rng(0)
    for _ in range(100):
        places, values = some_places(rng), rng.integers(100, size=SIZE).astype(dtype)
        expected = values.copy()
        assert np.array_equal(blocks.read(values, places), expected[places])
        for new in (0, rng.integers(3, size=places.size)):
            blocks.write(values, places, new)
            expected[places] = new
            assert np.array_equal(values, expected)


def test_what_was_read_does_not_change_with_its_source():
    values, places = np.zeros(SIZE, np.int64), np.arange(SIZE)
    before = blocks.read(values, places)
    blocks.write(values, places, 1)
    assert not before.any()


def test_array_that_takes_no_memory_can_be_read():
    assert blocks.read(uniform(SIZE, 7), np.arange(0, SIZE, 2)).tolist() == [7] * (SIZE // 2)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 16])
def test_each_row_gets_its_value_in_every_column(width):
    table = np.random.default_rng(0).random((200, width)) < 0.5
    assert across(table[:, 0], width).tolist() == [[first] * width for first, *_ in table.tolist()]
