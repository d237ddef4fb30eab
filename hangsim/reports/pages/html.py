"""Fills the templates. Everything is escaped, so users' text stays text."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from hangsim.diagnosis import Run, first_error_row
from hangsim.reviewing import Review
from hangsim.reviewing import wording as review_wording
from hangsim.scenarios import format_duration

from .. import wording as run_wording
from . import chart, graph, timeline


def run_page(*runs: Run) -> str:
    """Of one Run, or of a simulated and a real one that are to be compared."""
    page = _templates().get_template("run.html")
    return page.render(runs=runs, wording=run_wording, first_error_row=first_error_row)


def review_page(review: Review) -> str:
    return _templates().get_template("review.html").render(review=review, wording=review_wording)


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
