"""Explains a job that exited 0, with its work not done or its result not right."""

from math import inf, isclose

from hangsim.scenarios import RankSet

from ..trials.terms import TrialTerms
from ..trials.trial import Blow, TrialRun
from ..trials.visits import WRITES, StepSetting, named
from .handlers import swallower
from .judgement import Judgement, told
from .recoveries import WHOLE_OR_NOTHING, loaded_at, was_saving

#: A job may answer these by skipping one batch, and that is no early end.
_BAD_BATCH = ("error", "oom", "nan", "cuda_error")
_RAISE_IT = "Raise the error again, or exit with another code than 0, so that the job is restarted."
_ON_EVERY_RANK = (
    "Load the same checkpoint on every rank. DDP copies rank 0's weights only as it is built, and "
    "never the optimizer's state."
)


def bad_result(
    trial: TrialRun, blow: Blow, terms: TrialTerms, healthy: TrialRun
) -> Judgement | None:
    """The user's own `same` and `check` have the last word. Without them, the work is counted."""
    is_judged = bool(terms.same or terms.check)
    if is_judged and not trial.wrong:
        return None
    has_restarted = trial.has_restarted_since(blow)
    has_trained_on = has_restarted and any(each.steps for each in trial.attempts[-1].values())
    shortfall = None if is_judged and has_trained_on else _shortfall(trial, blow, healthy)
    lack = shortfall or (trial.missing and f"without {trial.missing}")
    if lack:
        return _false_success(trial, blow, lack)
    if not trial.wrong:
        return None
    if found := _saved_garbage(trial, blow):
        return found
    if has_restarted:
        return _wrong_resume(trial, blow, healthy)
    if where := swallower(blow, trial.traces):
        explanation = f"{told(blow)} The job caught that and went on, but {trial.wrong}."
        advice = f"Do the failed work again before going on. Or else: {_RAISE_IT}"
        return Judgement("wrong_result", where, where, explanation, advice)
    explanation = f"{told(blow)} The job completed with no restart, but {trial.wrong}."
    if blow.fault.fault == "nan":
        advice = (
            "Before each optimizer step and each save, check that the gradients or weights are "
            "finite. If they are not, have every rank fail, or do the step again."
        )
        return Judgement("wrong_result", "nan", blow.where, explanation, advice)
    advice = (
        "Have the job notice this fault: check each write, and the result of all background work."
    )
    return Judgement("wrong_result", "unnoticed", blow.where, explanation, advice)


def quitting(trial: TrialRun, blow: Blow) -> tuple[str, str, str]:
    """Why a rank exited 0 before its time: the line, what it did there, and the remedy."""
    if blow.fault.fault == "signal":
        advice = (
            "After a preemption, exit with another code than 0, such as 143. A launcher or a "
            "scheduler takes 0 for a finished job, and does not start it again."
        )
        if package := blow.trace.handler_package:
            advice += f" If {package} leaves by SystemExit, catch that around the training."
            return blow.where, f"A handler that {package} had set took the signal", advice
        line = named(blow.trace.handler) if blow.trace.handler else blow.where
        return line, "It handled the signal", advice
    if where := swallower(blow, trial.attempts[-1].values()):
        return where, f"The error was caught at {where}", _RAISE_IT
    return (
        blow.where,
        "Nothing failed",
        "Exit with another code than 0 unless all the work is done. Wait for the result of each "
        "background save, and have a watchdog exit with a failure.",
    )


def _shortfall(trial: TrialRun, blow: Blow, healthy: TrialRun) -> str | None:
    if not healthy.steps:
        done, due = trial.collectives, healthy.collectives
        return f"after {done} of its {due} collectives" if done < due else None
    may_skip = blow.fault.fault in _BAD_BATCH and not trial.has_restarted_since(blow)
    is_short = trial.steps < healthy.steps - may_skip
    return f"after {trial.steps} of its {healthy.steps} steps" if is_short else None


def _false_success(trial: TrialRun, blow: Blow, lack: str) -> Judgement:
    if trial.has_restarted_since(blow):
        if where := _skipper(trial, blow):
            explanation = (
                f"{told(blow)} The error was caught at {where}, and the job went on to save. The "
                f"restart took the failed steps for done, and exited 0 {lack}."
            )
            return Judgement("false_success", where, where, explanation, _RAISE_IT)
        return Judgement(
            "false_success",
            "resume",
            loaded_at(trial) or blow.where,
            f"{told(blow)} The restart took work for done that was not, and exited 0 {lack}.",
            "Mark work as done only after it is done, and let a resumed job do all that is left, "
            "the final save included.",
        )
    where, deed, advice = quitting(trial, blow)
    # Each handler is a cause of its own. Without one, the line is only where the fault fell.
    cause = advice if where == blow.where else where
    explanation = f"{told(blow)} {deed}, and the job exited 0 {lack}."
    return Judgement("false_success", cause, where, explanation, advice)


def _skipper(trial: TrialRun, blow: Blow) -> str | None:
    """The handler after which the struck rank came back to its loop, and the job saved."""
    traces = trial.attempts[blow.attempt].values()
    before = {each.site for each in blow.trace.visits if each.time <= blow.time}
    is_back = any(it.site in before and it.time > blow.time for it in blow.trace.visits)
    saves = (it for trace in traces for it in trace.visits if it.site.at in WRITES)
    has_saved = any(each.time > blow.time for each in saves)
    return swallower(blow, [blow.trace]) if is_back and has_saved else None


def _saved_garbage(trial: TrialRun, blow: Blow) -> Judgement | None:
    """NCCL's abort wakes a rank that waits for its GPU, about a second before SIGABRT ends it."""
    for rank, trace in trial.attempts[blow.attempt].items():
        process = trace.process
        if not process.errors or not process.errors[0].is_logged or trace.ignored_timeouts:
            continue
        raised = min((it.time for it in process.errors if not it.is_logged), default=inf)
        saves = (call for call in process.calls.values() if call.op == "checkpoint")
        times = [*(call.ended or inf for call in saves), *(time for time, _ in trace.written)]
        if any(process.errors[0].time < time < raised for time in times):
            where = [each for each in trace.visits if each.site.at in WRITES][-1].site.where
            return Judgement(
                "wrong_result",
                "garbage",
                where,
                f"{told(blow)} NCCL's abort woke rank {rank}, which in its last second saved what "
                f"the failed collective had left, at {where}. In the end {trial.wrong}.",
                "Have all ranks call dist.barrier() between writing a checkpoint and renaming it "
                "into place. After an abort that call raises.",
                stock=True,
            )
    return None


def _wrong_resume(trial: TrialRun, blow: Blow, healthy: TrialRun) -> Judgement:
    """What is not restored spoils every restart, wherever the fault fell. So it is one cause."""
    how, advice = _how_it_resumed(trial, healthy)
    where = loaded_at(trial) or blow.where
    if was_saving(blow):
        where, advice = blow.where, f"Keep all the state in one checkpoint. {WHOLE_OR_NOTHING}"
    if saved_at := _saved_by_handler(trial):
        where, how = saved_at, f"{how} Its handler of SIGTERM had saved, wherever the rank was."
        advice = f"Have the handler only set a flag, and save between two steps. {advice}"
    explanation = f"{told(blow)} The job restarted and completed, but {trial.wrong}. {how}"
    return Judgement("wrong_result", "resume", where, explanation.strip(), advice)


def _saved_by_handler(trial: TrialRun) -> str | None:
    for trace in trial.traces:
        handler = trace.handler and (trace.handler.file, trace.handler.function)
        for visit in (each for each in trace.visits if each.site.at == "checkpoint"):
            if inside := [it for it in visit.site.lines if (it.file, it.function) == handler]:
                return named(inside[0])
    return None


def _uneven_resume(trial: TrialRun, healthy: TrialRun) -> str | None:
    """Some ranks came back as they should, and others did not."""
    usual = healthy.attempts[0]
    is_whole = {r: kept == usual[r].steps for r, kept in trial.steps_kept.items() if r in usual}
    lack = "the weights of another step"
    if len(set(is_whole.values())) < 2:
        firsts = {rank: _pairs(trial, healthy, rank)[:1] for rank in trial.attempts[-1]}
        is_whole = {r: own.has_state for r in firsts for own, due in firsts[r] if due.has_state}
        lack = "an optimizer that had no state"
    right = RankSet(rank for rank in is_whole if is_whole[rank])
    wrong = RankSet(is_whole) - right
    return f"Unlike {right.label}, {wrong.label} resumed with {lack}." if right and wrong else None


def _pairs(trial: TrialRun, healthy: TrialRun, rank: int) -> list[tuple[StepSetting, StepSetting]]:
    """Each step of the rank's last attempt, with the same step of a healthy run."""
    own = trial.attempts[-1][rank].settings
    usual = healthy.attempts[0][rank].settings if rank in healthy.attempts[0] else []
    return list(zip(reversed(own), reversed(usual), strict=False))[::-1]


def _how_it_resumed(trial: TrialRun, healthy: TrialRun) -> tuple[str, str]:
    """Its last steps are held against a healthy run's last."""
    if found := _uneven_resume(trial, healthy):
        return found, _ON_EVERY_RANK
    lost = trial.run.steps_lost
    if lost is not None and (kept := trial.steps - lost) != healthy.steps:
        return (
            f"Its weights had {kept} steps in all, and a healthy run's have {healthy.steps}.",
            "Resume at the first step that the checkpoint does not hold, in the right epoch.",
        )
    pairs = _pairs(trial, healthy, min(trial.attempts[-1]))
    if pairs and pairs[0][1].has_state and not pairs[0][0].has_state:
        return (
            "It resumed with an optimizer that had no state.",
            "Save the optimizer's state_dict with the model's, and load both.",
        )
    for own, due in pairs:
        for rate, right in zip(own.rates, due.rates, strict=False):
            if not isclose(rate, right, rel_tol=1e-12):
                return (
                    f"A step had a learning rate of {rate:.6g}, where a healthy run's has "
                    f"{right:.6g}.",
                    "Save the scheduler's state_dict too, after its step, and load it.",
                )
    return (
        "The learning rates were right, and the optimizer had its state." if pairs else "",
        "Save and restore all that the next step depends on: the place in the data, each rank's "
        "random number generators, buffers, a gradient scaler and any running average. Cut a "
        "file that grows at each step back to the checkpoint.",
    )
