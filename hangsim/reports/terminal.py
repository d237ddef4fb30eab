"""A Run on one screen, at any cluster size."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from hangsim.diagnosis import Event, RankRow, Run, Wait, awaited, first_error_row
from hangsim.diagnosis.reasons import code_of
from hangsim.scenarios import format_duration

from .wording import fate, recovery, verdict, why_no_end

if TYPE_CHECKING:
    from hangsim.experiments.advice import Advice

_WIDEST = 120
_STATUS_STYLE = {"completed": "bold green", "failed": "bold red", "hung": "bold yellow"}
_EVENT_STYLE = {"fault": "magenta", "error": "red"}

Section = tuple[str, Sequence[str | Text]]


def console() -> Console:
    """Takes no text for markup, and leaves lines whole when they go to a file or a pipe."""
    plain = Console(markup=False, highlight=False, emoji=False)
    plain.width = min(plain.width, _WIDEST) if plain.is_terminal else _WIDEST
    return plain


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def short_name(name: str) -> str:
    """A long command loses its middle: the launcher's options say less than the script does."""
    text = printable(name)
    if len(text) <= 80:
        return text
    return f"{text[:20].partition(' ')[0]} ... {text[-55:].split(' ', 1)[-1]}"


def show(run: Run, advice: Sequence["Advice"] = (), *, as_expected: bool = False) -> None:
    out = console()
    paragraph(out, _headline(run, as_expected))
    paragraph(out, run.explanation)
    if row := first_error_row(run):
        out.print()
        # Unwrapped, so that the line can be searched for and pasted as the real one can.
        out.print(Text(f"rank {row.ranks.first}: ", "dim") + _message(row), soft_wrap=True)
    out.print()
    print_sections(out, _sections(run, advice))


def paragraph(out: Console, text: str | Text) -> None:
    """Wrapped at words on a terminal, and one line in a file or a pipe."""
    out.print(printable(text) if isinstance(text, str) else text, soft_wrap=not out.is_terminal)


def print_sections(out: Console, sections: Iterable[Section]) -> None:
    """Each title in the margin, beside its lines. A section without lines is left out."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for title, lines in sections:
        for index, line in enumerate(lines):
            cell = Text(printable(line)) if isinstance(line, str) else line
            table.add_row(title if index == 0 else "", cell)
    print_trimmed(out, table)


def print_trimmed(out: Console, table: Table) -> None:
    """Without the spaces that pad a table's last column."""
    for segments in out.render_lines(table, pad=False):
        text = Text.assemble(*((part.text, part.style or "") for part in segments))
        text.rstrip()
        out.print(text)


def _headline(run: Run, as_expected: bool) -> Text:
    return Text.assemble(
        (short_name(run.scenario), "bold"),
        (f" ({run.mode}, {run.world_size:,} rank{'s' * (run.world_size != 1)}): ", "dim"),
        (run.status.upper(), _STATUS_STYLE[run.status]),
        verdict(run),
        (" (as expected)" if as_expected else "", "green"),
    )


def _message(row: RankRow) -> Text:
    lines = [line[:400] for line in (row.message or "").splitlines() if line.strip()]
    return Text(printable("\n".join(lines[:4])), "red")


def _sections(run: Run, advice: Sequence["Advice"]) -> Iterator[Section]:
    yield "Waits", _few(run.waits, 4, "waits", _wait)
    if run.timeout:
        name, value = run.timeout.name, format_duration(run.timeout.value_s)
        yield "Timeout", [f"{name} = {value} ({run.timeout.source})"]
    if run.status == "hung":
        yield "No end", _few(why_no_end(run), 3, "reasons")
    yield "Timeline", [_event(event) for event in _highlights(run.timeline, 7)]
    yield "Recovery", recovery(run)
    yield "Ranks", _few(run.ranks, 5, "rows", fate)
    for title, helps in (("Helps", True), ("No help", False), ("Untried", None)):
        yield (
            title,
            [
                f"{each.change}: {each.outcome}".removesuffix(": ")
                for each in advice
                if each.helps is helps
            ],
        )
    yield "Notes", [Text(printable(note), "dim") for note in run.notes]


def _wait(wait: Wait) -> str:
    place = f" in {wait.where}" if wait.what else ""
    return f"{wait.ranks.label} waited{place} for {awaited(wait)}"


def _highlights(timeline: Sequence[Event], most: int) -> list[Event]:
    """In order of time, but first choosing the first event of each kind, the last, and restarts."""
    firsts = {event.kind: index for index, event in reversed(list(enumerate(timeline)))}
    restarts = [index for index, event in enumerate(timeline) if code_of(event.text) == "restarted"]
    order = (*firsts.values(), len(timeline) - 1, *restarts[:2], *range(len(timeline)))
    wanted = order if timeline else ()
    return [timeline[index] for index in sorted(list(dict.fromkeys(wanted))[:most])]


def _event(event: Event) -> Text:
    return Text.assemble(
        (f"{format_duration(event.at_s):<9} ", "dim"),
        (printable(str(event)), _EVENT_STYLE.get(event.kind, "")),
    )


def _few(items: Sequence[Any], most: int, noun: str, word: Callable[[Any], str] = str) -> list[str]:
    if len(items) <= most:
        return [*map(word, items)]
    rest = f"... and {len(items) - most + 1} more {noun} (see --json)"
    return [*map(word, items[: most - 1]), rest]
