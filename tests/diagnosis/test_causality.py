import pytest

from hangsim.diagnosis import LOGGED, SIMULATED, SUPERVISED, ErrorStamp


def test_cause_that_is_stamped_just_after_its_echo_is_first():
    echo = ErrorStamp(10.0, "peer_lost", 0)
    assert SUPERVISED.first([echo, ErrorStamp(10.4, "oom", 1)]) == 1
    assert SUPERVISED.first([echo, ErrorStamp(10.6, "oom", 1)]) == 0


def test_handlers_error_and_launchers_report_cause_nothing():
    echo = ErrorStamp(10.0, "peer_lost", 0)
    assert SUPERVISED.first([echo, ErrorStamp(10.1, "user_error", 0)]) == 0
    assert SUPERVISED.first([echo, ErrorStamp(10.1, "user_error", 1, is_hearsay=True)]) == 0


def test_schedulers_kill_is_no_echo():
    assert SUPERVISED.first([ErrorStamp(10.1, "oom", 1), ErrorStamp(10.0, "killed", None)]) == 1


def test_lowest_rank_stands_for_errors_that_are_alike_and_equally_early():
    first = ErrorStamp(5, "oom", 3, is_own=True)
    assert SIMULATED.first([first, ErrorStamp(5, "oom", 1)]) == 1
    assert SIMULATED.first([first, ErrorStamp(5, "user_error", 1, is_own=True)]) == 1
    assert SIMULATED.first([first, ErrorStamp(5, "peer_lost", 1)]) == 0
    assert SIMULATED.first([first, ErrorStamp(6, "oom", 1)]) == 0


def test_simulators_order_within_an_instant_is_kept():
    assert SIMULATED.first([ErrorStamp(5, "peer_lost", 3), ErrorStamp(5, "oom", 1)]) == 0


def test_logs_show_no_order_within_a_second():
    assert not LOGGED.is_later(1)
    assert LOGGED.is_later(2)


@pytest.mark.parametrize(("later_s", "first"), [(0.02, 1), (2.0, 0)])
def test_store_timeout_that_falls_due_with_the_watchdogs_comes_first(later_s, first):
    logged = ErrorStamp(10.0, "collective_timeout", 0, is_watchdogs=True)
    assert SUPERVISED.first([logged, ErrorStamp(10.0 + later_s, "store_timeout", 1)]) == first
