"""Pictures of Runs and reviews: HTML pages that work offline, and traces for Perfetto.

A page is one file with no script in it. Its drawings are SVG, each laid out by a module here.
May import `reports.wording`, `reviewing`, `diagnosis` and `scenarios`.
"""

from .html import review_page, run_page
from .perfetto import perfetto_trace

__all__ = ["perfetto_trace", "review_page", "run_page"]
