import pytest

TRAIN = "{op: loop, times: 5, body: [{op: work, name: step, takes: 2s}, {op: all_reduce}]}"


def test_culprit_is_the_slow_rank_and_not_the_one_with_a_harmless_fault(play):
    steps = "{op: barrier}, {op: work, takes: 1m, ranks: 3}, {op: barrier}"
    assert play(steps, "delay ranks=1 at=barrier nth=2 duration=1s").culprits == [3]


def test_fault_beyond_the_last_match_never_fires(play):
    run = play(TRAIN, "kill ranks=1 at=step nth=6")
    assert (run.status, run.faults[0].fired_at_s) == ("completed", None)


def test_nth_counts_only_within_the_named_group(play):
    steps = """{op: new_group, group: pair}, {op: loop, times: 5, body: [
        {op: work, takes: 1s}, {op: all_reduce}, {op: all_reduce, group: pair}]}"""
    run = play(steps, "kill ranks=1 at=all_reduce group=pair nth=4", groups={"pair": [0, 1]})
    assert run.faults[0].fired_at_s == pytest.approx(4, abs=0.01)


@pytest.mark.parametrize(("repeat", "total_s"), [("false", 11), ("true", 13)])
def test_repeat_strikes_every_step_from_the_nth(play, repeat, total_s):
    run = play(TRAIN, f"delay ranks=1 at=step nth=3 duration=1s repeat={repeat}")
    assert run.ended_at_s == pytest.approx(total_s, abs=0.01)


def test_timed_fault_interrupts_work(play):
    run = play(TRAIN, "error ranks=1 after=3s")
    assert (run.symptom, run.detected_at_s, run.rank(1).where) == ("user_error", 3, "step")


def test_short_freeze_only_delays(play):
    run = play(TRAIN, "freeze ranks=1 at=all_reduce nth=2 duration=4s")
    assert (run.status, round(run.ended_at_s)) == ("completed", 14)


def test_early_exit_keeps_its_code(play):
    run = play(TRAIN, "exit ranks=1 at=step nth=2 code=3")
    assert (run.rank(1).fate, run.rank(1).exit_code, run.culprits) == ("exited", 3, [1])


def test_job_still_making_progress_at_the_horizon_has_no_culprit(play):
    run = play(TRAIN, horizon=5)
    assert (run.status, run.ended_by, run.ended_at_s, run.culprits) == ("hung", "horizon", 5, [])


def test_freeze_inside_work_comes_on_top_of_it_and_so_do_delays(play):
    freeze = "freeze ranks=2 after=10s duration=40s"
    delays = [f"delay ranks=2 at=all_reduce duration={seconds}s" for seconds in (5, 7)]
    steps = "{op: work, takes: 100s}, {op: all_reduce}"
    run = play(steps, freeze, *delays, timeouts__process_group="10m")
    assert run.ended_at_s == pytest.approx(152, abs=0.01)


def test_freezes_that_overlap_cost_their_span_once(play):
    freezes = [f"freeze ranks=2 after={after}s duration=40s" for after in (10, 30)]
    assert play("{op: work, takes: 100s}", *freezes).ended_at_s == pytest.approx(160)


@pytest.mark.parametrize(("duration", "fired_at_s"), [("duration=40s", 50), ("", None)])
def test_frozen_rank_raises_only_when_it_has_thawed(play, duration, fired_at_s):
    faults = (f"freeze ranks=2 after=10s {duration}", "error ranks=2 after=20s")
    assert play("{op: work, takes: 100s}", *faults).faults[1].fired_at_s == fired_at_s


def test_faults_that_share_a_trigger_each_strike_at_their_own_count(play):
    steps = "{op: loop, times: 1000, body: [{op: work, name: step, takes: 1s}, {op: barrier}]}"
    delays = [f"delay ranks={n % 4} at=step nth={100 * n + 1} duration=2s" for n in range(5)]
    run = play(steps, *delays, "delay ranks=0 at=step nth=1 duration=3s")
    fired = [round(fault.fired_at_s) for fault in run.faults]
    assert fired == [0, 105, 207, 309, 411, 2]
