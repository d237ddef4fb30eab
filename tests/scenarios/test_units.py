from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hangsim.scenarios import RankSet, format_duration, format_size, parse_duration, parse_size
from hangsim.scenarios.units import parse_bandwidth


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("500ms", 0.5),
        ("10m", 600),
        ("10 min", 600),
        ("10 Minutes", 600),
        ("1h30m", 5400),
        ("1h 30m", 5400),
        ("1.5h", 5400),
        ("00:30:00", 1800),
        ("1-00:00:00", 86400),
        ("2-12:30", 2 * 86400 + 12 * 3600 + 30 * 60),
        ("1e3", 1000),
        ("1_800", 1800),
        (90, 90),
        (timedelta(minutes=2), 120),
    ],
)
def test_durations_read_as_people_type_them(typed, seconds):
    assert parse_duration(typed) == seconds


@pytest.mark.parametrize("typed", ["25 mn", "-5s", "", "nan", "inf", "1h30", True, [1], "1,5h"])
def test_what_is_no_duration_is_refused_with_examples(typed):
    with pytest.raises(ValueError, match=r"is not a duration\. Try 25m"):
        parse_duration(typed)


def test_two_part_clock_time_is_ambiguous():
    with pytest.raises(ValueError, match=r"minutes or hours\. Write 10m0s or 10h0m"):
        parse_duration("10:00")


def test_slurms_days_and_hours_could_be_a_range():
    with pytest.raises(ValueError, match=r"Slurm's days and hours\. For those, write 2d12h"):
        parse_duration("2-12")


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("64M", 64 * 2**20),
        ("64m", 64 * 2**20),
        ("64Mi", 64 * 2**20),
        ("64MiB", 64 * 2**20),
        ("64 MB", 64_000_000),
        ("1e9", 10**9),
        ("0.5GiB", 2**29),
        (4096, 4096),
    ],
)
def test_mb_is_decimal_and_mib_and_m_are_binary(typed, size):
    assert parse_size(typed) == size


@pytest.mark.parametrize(
    ("typed", "rate"), [("25GB/s", 25e9), ("80Mbit/s", 1e7), ("100Gbps", 12.5e9), ("8 Gb/s", 1e9)]
)
def test_bandwidth_tells_bits_from_bytes(typed, rate):
    assert parse_bandwidth(typed) == rate


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0s"), (0.25, "250ms"), (6.04, "6.04s"), (605, "10m5s"), (7200, "2h")]
)
def test_durations_print_short(seconds, text):
    assert format_duration(seconds) == text


@pytest.mark.parametrize(
    ("typed", "ranks"),
    [(2, [2]), ([3, 0], [0, 3]), ("0-3, 8", [0, 1, 2, 3, 8]), ("0-24:8", [0, 8, 16, 24])],
)
def test_rank_sets_read_in_every_form(typed, ranks):
    assert list(RankSet.parse(typed)) == ranks


def test_regular_sets_print_short_at_any_size():
    assert str(RankSet(range(0, 131072, 8))) == "0-131064:8"
    assert len(str(RankSet(rank for rank in range(131072) if rank % 8))) < 100


RANKS = st.sets(st.integers(0, 200)) | st.builds(
    lambda period, motif: {r for r in range(300) if r % period in motif},
    st.integers(2, 12),
    st.sets(st.integers(0, 11)),
)


@settings(derandomize=True, database=None, deadline=None)
@given(RANKS, RANKS)
def test_rank_sets_behave_as_sets_and_survive_printing(one, other):
    ours, theirs = RankSet(one), RankSet(other)
    assert list(ours | theirs) == sorted(one | other)
    assert list(ours & theirs) == sorted(one & other)
    assert list(ours - theirs) == sorted(one - other)
    assert not one or RankSet.parse(str(ours)) == ours


def test_long_motif_prints_short_too():
    motif = {0, 2, 3, 4, 16, 18, 19, 25, 30, 41, 43, 50}
    ranks = RankSet(rank for rank in range(131072) if rank % 64 in motif and rank != 770)
    assert len(str(ranks)) < 2000
    assert RankSet.parse(str(ranks)) == ranks


@pytest.mark.parametrize("typed", ["0B", "100B", "4KiB", "64MiB", "1.5GiB", "250MB", "1GB", "2TB"])
def test_round_size_is_shown_as_it_was_typed(typed):
    assert format_size(parse_size(typed)) == typed
