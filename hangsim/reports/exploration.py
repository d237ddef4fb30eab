"""A search in the terminal: while it runs, and when it has ended."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from hangsim.faultinject.exploring.result import Exploration, Weakness
from hangsim.scenarios import format_duration

from .terminal import console, paragraph, print_sections, printable, short_name

if TYPE_CHECKING:
    from hangsim.faultinject.exploring.search import SearchNews

OUTCOMES = {
    "unharmed": "unharmed",
    "recovered": "recovered",
    "failed": "failed with no restart left",
    "silent_hang": "hung",
    "failed_recovery": "did not recover",
    "wrong_result": "wrong result",
    "false_success": "false success",
    "not_fired": "never fired",
    "unknown": "unknown",
}


@contextlib.contextmanager
def following(budget: str) -> Iterator[Callable[["SearchNews"], None]]:
    """On standard error: each finding as it comes, and on a terminal a bar."""
    out = Console(stderr=True, markup=False, highlight=False, emoji=False)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn())
    bar = Progress(
        *columns, TimeElapsedColumn(), console=out, transient=True, disable=not out.is_terminal
    )
    task = bar.add_task("Healthy runs", total=None)

    def follow(news: "SearchNews") -> None:
        if not news.planned:
            paragraph(out, f"Your command will run many times, for about {budget} at most.")
            bar.start()
            return
        doing = "Trials" if news.done < news.planned else "Confirming"
        bar.update(task, description=doing, completed=news.done, total=news.planned)
        if news.finding:
            paragraph(out, Text("Found ", "dim") + _heading(news.finding))

    try:
        yield follow
    finally:
        if bar.live.is_started:
            bar.stop()


def show(exploration: Exploration, tests: Path | None = None) -> None:
    out = console()
    style = "bold red" if exploration.own else "bold green"
    job = Text(short_name(exploration.job), "bold")
    paragraph(out, Text.assemble(job, ": ", (verdict(exploration), style)))
    paragraph(out, effort(exploration))
    stock = [each for each in exploration.findings if each.stock]
    for finding in exploration.own:
        _finding(out, finding)
    if stock:
        out.print()
        paragraph(out, Text("Any plain PyTorch job has these too:", "bold"))
    for finding in stock:
        _finding(out, finding)
    out.print()
    notes = [Text(printable(note), "dim") for note in exploration.notes]
    written = [f"pytest {tests}"] if tests and exploration.findings else []
    print_sections(out, [("Tests", written), ("Notes", notes)])


def verdict(exploration: Exploration) -> str:
    count = len(exploration.own)
    if count:
        return f"{count} finding{'s' * (count > 1)}"
    return "no finding of its own" + " so far" * bool(exploration.untried or not exploration.trials)


def effort(exploration: Exploration) -> str:
    counts = Counter(each.outcome for each in exploration.points)
    ends = ", ".join(f"{count} {OUTCOMES[outcome]}" for outcome, count in counts.most_common())
    left = f" No time was left for {exploration.untried} more." * bool(exploration.untried)
    trials = f"{exploration.trials} trial{'s' * (exploration.trials != 1)}"
    return f"{trials} in {format_duration(round(exploration.real_s))}{ends and ': '}{ends}.{left}"


def standing(finding: Weakness) -> str:
    trials = f"{finding.trials} trial{'s' * (finding.trials > 1)}"
    return trials if finding.confirmed else f"{trials}, not yet confirmed"


def _heading(finding: Weakness) -> Text:
    return Text.assemble(
        (finding.kind + " (stock)" * finding.stock, "yellow" if finding.stock else "bold red"),
        " at ",
        (printable(finding.where), "bold"),
    )


def _finding(out: Console, finding: Weakness) -> None:
    out.print()
    paragraph(out, _heading(finding) + Text(f" ({standing(finding)})", "dim"))
    logs = [finding.logs] if finding.logs else []
    sections = [("  What", [finding.explanation]), ("  Remedy", [finding.advice]), ("  Logs", logs)]
    print_sections(out, sections)
    # Unwrapped, so that it can be pasted.
    out.print(Text(f"  {printable(finding.command)}", "dim"), soft_wrap=True)
