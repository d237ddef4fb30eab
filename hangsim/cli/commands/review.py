"""`hangsim review`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table
from rich.text import Text

from hangsim.reports import terminal
from hangsim.scenarios import ScenarioError

from ..files import check_outputs, save_page
from ..options import HtmlOption, JsonOption, ScenarioArgument, SetOption, request
from ..output import CHECK_FAILED, complain

if TYPE_CHECKING:
    from hangsim.reviewing import Review

_VERDICT_STYLE = {
    "too_short": "bold red",
    "tight": "yellow",
    "ok": "green",
    "too_long": "yellow",
    "unknown": "bold yellow",
}


def review(
    scenario: ScenarioArgument,
    sets: SetOption = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 if a timeout is, or may be, too short.")
    ] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    as_json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Check a job's timeouts by simulating it, and suggest fixes."""
    from hangsim import reviewing
    from hangsim.reports.progress import share_done
    from hangsim.reviewing import wording

    if markdown and as_json:
        raise ScenarioError("--markdown and --json both print to standard output. Keep one.")
    check_outputs([scenario], html=html)
    job = request(scenario, sets, None, None).scenario
    with share_done(f"Reviewing {job.name}") as progress:
        found = reviewing.review(job, progress=progress)
    if as_json:
        print(found.to_json())
    elif markdown:
        print(terminal.printable(wording.markdown(found)), end="")
    else:
        _show(found)
    if html:
        from hangsim.reports.pages import review_page

        save_page(html, review_page(found))
    if check and found.failures:
        complain("\n".join(f"FAILED: {failure}" for failure in found.failures))
        raise typer.Exit(CHECK_FAILED)


def _show(found: "Review") -> None:
    from hangsim.reviewing import prices, probe_table, wording

    out = terminal.console()
    title = Text.assemble(
        (terminal.printable(found.scenario), "bold"), (f" ({found.world_size:,} ranks)", "dim")
    )
    terminal.paragraph(out, title + Text(f": {terminal.printable(found.summary)}"))
    out.print()
    if found.goodput:
        for number, line in enumerate(wording.leads(found), 1):
            terminal.paragraph(out, Text(f"{number}. {terminal.printable(line)}", "bold"))
        out.print()
        terminal.print_trimmed(out, _table(prices.LOSS_HEADINGS, prices.loss_rows(found.goodput)))
        for line in prices.findings(found.goodput):
            terminal.paragraph(out, f"  {terminal.printable(line)}")
        out.print()
    terminal.print_trimmed(out, _table(wording.TIMEOUT_HEADINGS, wording.timeout_rows(found)))
    for source in wording.sources(found):
        terminal.paragraph(out, Text(f"  {terminal.printable(source)}", "dim"))
    if rows := probe_table.probe_rows(found):
        terminal.paragraph(out, f"\n{wording.probe_caption(found)}:")
        terminal.print_trimmed(out, _table(probe_table.PROBE_HEADINGS, rows))
    out.print()
    traps = [trap.text for trap in found.traps]
    terminal.print_sections(
        out, [("Unguarded", probe_table.unguarded_lines(found)), ("Traps", traps)]
    )
    for fix in found.fixes:
        out.print(Text(f"\nFix: {wording.titled(fix)}", "bold"))
        for line in fix.lines:
            out.print(Text(f"    {terminal.printable(line)}", "cyan"), soft_wrap=True)
        for line in (wording.outcome(fix), f"In the scenario: {wording.as_scenario(fix)}"):
            terminal.paragraph(out, Text(f"  {terminal.printable(line)}", "dim"))
    if found.notes:
        terminal.paragraph(out, Text("\n" + "\n".join(found.notes), "dim"))


def _table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> Table:
    table = Table(box=None, padding=(0, 2, 0, 0), header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(
            *(Text(terminal.printable(cell), _VERDICT_STYLE.get(cell, "")) for cell in row)
        )
    return table
