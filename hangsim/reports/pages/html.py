"""Fills the templates. Everything is escaped, so users' text stays text."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from hangsim.diagnosis import Run, first_error_row
from hangsim.faultinject.exploring.result import Exploration
from hangsim.reviewing import Review, prices, probe_table
from hangsim.reviewing import wording as review_wording
from hangsim.scenarios import format_duration

from .. import exploration as exploration_wording
from .. import wording as run_wording
from . import chart, costs, graph, grid, timeline


def run_page(*runs: Run) -> str:
    """Of one Run, or of a simulated and a real one that are to be compared."""
    page = _templates().get_template("run.html")
    return page.render(runs=runs, wording=run_wording, first_error_row=first_error_row)


def review_page(review: Review) -> str:
    page = _templates().get_template("review.html")
    return page.render(
        review=review,
        wording=review_wording,
        prices=prices,
        probe_table=probe_table,
        costs=costs.lay_out,
    )


def exploration_page(exploration: Exploration) -> str:
    faults, rows = grid.lay_out(exploration)
    page = _templates().get_template("exploration.html")
    return page.render(
        exploration=exploration, faults=faults, rows=rows, wording=exploration_wording
    )


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: round(value, 1) if isinstance(value, float) else value,
    )
    templates.filters["duration"] = format_duration
    templates.globals.update(timeline=timeline.lay_out, graph=graph.lay_out, charts=chart.lay_out)
    return templates
