"""One trial of a search by itself, as `hangsim inject` and a written test repeat it."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from hangsim.scenarios import Fault

from .. import injection
from ..report import ObservedRun
from .trials.rehearsal import healthy_run
from .trials.runner import Setup, TrialRunner
from .trials.terms import TrialTerms as TrialTerms
from .verdicts.judgement import Judgement
from .verdicts.judging import judge


def try_faults(
    terms: TrialTerms, faults: Iterable[Fault | str], **how: Any
) -> tuple[ObservedRun, Judgement]:
    """The job is run healthy too, afterwards, if the verdict needs that. `how` is a `Setup`."""
    setup = Setup(**how)
    parsed = injection.parse_faults(faults)
    injection.strikes_of(parsed)  # A bad fault is refused before anything runs.
    with contextlib.closing(TrialRunner(terms)) as runner:
        if not parsed:
            return healthy_run(runner, setup).run, Judgement("unharmed")
        quiet = dataclasses.replace(setup, logs=None, output=None)
        healthy = functools.cache(lambda: healthy_run(runner, quiet))
        trial = runner.run(parsed, setup, healthy)
        if trial.blow is None and trial.exit_code != 0:
            healthy()  # A job that is broken anyway is refused as that.
        return trial.run, judge(trial, terms, healthy)
