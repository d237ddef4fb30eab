"""Tells apart the ways in which a trial can end."""

from collections.abc import Callable

from ..trials.scheduler import OUT_OF_PATIENCE
from ..trials.terms import TrialTerms
from ..trials.trial import TrialRun
from .hangs import silent_hang
from .judgement import Judgement
from .recoveries import failed_recovery, stock_restart
from .results import bad_result


def judge(trial: TrialRun, terms: TrialTerms, healthy: Callable[[], TrialRun]) -> Judgement:
    """`healthy` is called only if the verdict needs a run to compare with."""
    blow = trial.blow
    if blow is None:
        return Judgement("not_fired")
    has_restarted = trial.has_restarted_since(blow)
    if trial.exit_code == 0:
        is_unharmed = not (has_restarted or trial.run.errors)
        found = bad_result(trial, blow, terms, healthy())
        return found or Judgement("unharmed" if is_unharmed else "recovered")
    if trial.exit_code is None and trial.stopped != OUT_OF_PATIENCE:
        why = f"The job kept running until it was stopped. {trial.run.explanation}"
        return Judgement("unknown", explanation=why)
    if has_restarted and trial.restart_warning:
        return stock_restart(trial, blow)
    if trial.exit_code is None:
        return silent_hang(trial, blow, terms.patience_s, healthy)
    return failed_recovery(trial, blow) if has_restarted else Judgement("failed")
