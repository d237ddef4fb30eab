"""Pictures of Runs, reviews and searches: HTML pages that work offline, and traces for Perfetto.

A page is one file with no script in it. Its drawings are SVG, each laid out by a module here.
May import the rest of `reports`, and all that is below it.
"""

from .html import exploration_page, review_page, run_page
from .perfetto import perfetto_trace

__all__ = ["exploration_page", "perfetto_trace", "review_page", "run_page"]
