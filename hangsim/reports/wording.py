"""A Run in words, which the terminal and the HTML page both show."""

from hangsim.diagnosis import RankRow, Run, predicate
from hangsim.scenarios import RankSet, format_duration


def verdict(run: Run) -> str:
    """What follows the status: ", store_timeout at 10m, culprit rank 0"."""
    text = " for ever" if run.ended_by == "deadlock" else ""
    if run.status == "completed":
        text = f" in {format_duration(run.ended_at_s)}"
    if run.restarts:
        text += f" after {run.restarts} restart{'s' * (run.restarts > 1)}"
    if run.symptom:
        text += f", {run.symptom} at {format_duration(run.detected_at_s or 0)}"
    elif run.detected_at_s is not None:
        text += f", noticed by the job itself at {format_duration(run.detected_at_s)}"
    elif run.status != "completed":
        text += ", with no error"
    return text + (f", culprit {RankSet(run.culprits).label}" if run.culprits else "")


def recovery(run: Run) -> list[str]:
    """How the job got on after its first failure."""
    lines = []
    if run.recovered_at_s is not None and run.mode != "simulated":
        how = "through init again" if run.restarts else "back at work, with no restart,"
        lines.append(f"{how} at {format_duration(run.recovered_at_s)}")
    if run.steps_lost or (run.steps_lost == 0 and lines):
        lines.append(f"optimizer steps lost: {run.steps_lost}")
    return lines


def why_no_end(run: Run) -> list[str]:
    reasons: dict[str, list[RankSet]] = {}
    for wait in run.stuck:
        if wait.unguarded:
            reasons.setdefault(f"no timer covers it, as {wait.unguarded}", []).append(wait.ranks)
        elif wait.timeout:
            due = format_duration(wait.since_s + wait.timeout.value_s)
            reason = f"the {wait.timeout.name} timeout is not due until {due}"
            reasons.setdefault(f"{reason} ({wait.timeout.source})", []).append(wait.ranks)
    lines = [f"{RankSet.union(ranks).label}: {reason}" for reason, ranks in reasons.items()]
    alive = RankSet.union(row.ranks for row in run.ranks if row.fate == "stuck")
    idle = alive - RankSet.union(wait.ranks for wait in run.stuck)
    if run.ended_by == "horizon":
        lines.append(f"stopped looking at {format_duration(run.ended_at_s)}")
    elif idle:
        lines.append(predicate(idle, "is in no call to torch.distributed, so no timer runs there"))
    return lines


def fate(row: RankRow) -> str:
    text = f"{row.ranks.label} {row.fate}"
    if row.where:
        text += f" in {row.where}"
    if row.at_s is not None:
        text += f" at {format_duration(row.at_s)}"
    details = [row.symptom, f"exit {row.exit_code}" if row.exit_code else None]
    return text + (f" ({', '.join(filter(None, details))})" if any(details) else "")
