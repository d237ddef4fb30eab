import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest

from hangsim import load, review, simulate
from hangsim.reports.pages import perfetto_trace, review_page, run_page

TRAINING = Path(__file__).parents[3] / "benchmarks" / "training.yaml"
CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
HOSTILE = '</title><script>document.title="run"</script><img src=x>'

# Shows the page in a frame, and reports on it as laid out.
INSPECTOR = """<!doctype html><iframe src="page.html" width="1100" height="900"></iframe><pre></pre>
<script>onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  const sticksOut = (text) => {
    const own = text.getBoundingClientRect(), around = text.closest("svg").getBoundingClientRect();
    return own.left < around.left - 1 || own.right > around.right + 1
      || own.bottom > around.bottom + 1;
  };
  document.querySelector("pre").textContent = encodeURIComponent(JSON.stringify({
    heading: all("h1")[0].textContent,
    text: page.body.textContent,
    background: frames[0].getComputedStyle(page.body).backgroundColor,
    foreign: all("script, img, link, iframe").length,
    lanes: all("svg > text.name").map((name) => name.firstChild.textContent),
    drawn: all("svg rect, svg polyline").filter((shape) => shape.getBBox().width > 0).length,
    clipped: all("svg text").filter(sticksOut).map((text) => text.textContent),
    scrolls: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  }));
};</script>"""


@pytest.fixture
def rendered(tmp_path):
    if CHROMIUM is None:
        pytest.skip("needs Chromium on PATH")

    def render(page, *flags):
        (tmp_path / "page.html").write_text(page, encoding="utf-8")
        (tmp_path / "inspector.html").write_text(INSPECTOR)
        quiet = ["background-networking", "component-update", "gpu", "quic", "sync"]
        command = [
            *(CHROMIUM, "--headless", "--no-first-run", "--allow-file-access-from-files", *flags),
            *(f"--disable-{feature}" for feature in quiet),
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            f"--user-data-dir={tmp_path / 'profile'}",
            "--dump-dom",
            (tmp_path / "inspector.html").as_uri(),
        ]
        dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        seen = json.loads(unquote(re.search(r"<pre>(.*?)</pre>", dom)[1]))
        assert (seen["foreign"], seen["clipped"], seen["scrolls"]) == (0, [], False)
        return seen

    return render


def test_small_run_leads_with_its_verdict_and_folds_like_ranks(rendered):
    seen = rendered(run_page(simulate("first-forward-hang", spans=True)))
    assert seen["heading"] == "Hung for ever, with no error, culprit rank 2"
    assert seen["lanes"] == ["rank 2", "ranks 0-1,3"]
    assert "no timer" in seen["text"]
    assert seen["background"] == "rgb(255, 255, 255)"


def test_run_of_16384_ranks_is_a_small_page_also_in_the_dark(rendered):
    page = run_page(simulate(load(TRAINING, {"cluster.nodes": 2048}), spans=True))
    seen = rendered(page, "--force-dark-mode")
    assert len(page) < 200_000
    assert seen["lanes"][0] == "rank 777"
    assert len(seen["lanes"]) <= 12
    assert seen["background"] == "rgb(20, 23, 28)"


def test_review_draws_the_trade_and_keeps_users_text_as_text(rendered):
    seen = rendered(review_page(review(load("rank0-evaluates", {"name": HOSTILE}))))
    assert seen["heading"] == "A healthy run can fail"
    assert seen["drawn"] == 2
    assert HOSTILE in seen["text"]


def test_review_with_prices_leads_with_the_best_change_and_draws_the_costs(rendered):
    steps = {"op": "loop", "times": 10, "body": [{"op": "work", "takes": 1}, {"op": "barrier"}]}
    loop = {"op": "loop", "times": 10**4, "body": [steps, {"op": "checkpoint", "takes": 30}]}
    found = review(
        {
            "cluster": {"nodes": 2},
            "failures": {"per_1000_node_days": 1000},
            "monitors": [{"name": HOSTILE, "timeout": "20m"}],
            "program": [{"op": "init"}, loop],
        }
    )
    seen = rendered(review_page(found))
    assert re.fullmatch(r"Checkpoint every \w+, not 10s: saves .* a month", seen["heading"])
    assert seen["drawn"] == 4
    assert HOSTILE in seen["text"]


def test_crosscheck_page_leads_with_the_comparison_and_keeps_users_text_as_text(rendered):
    run = simulate(
        load("rank0-slow-load", {"name": HOSTILE, "load_model.name": HOSTILE}), spans=True
    )
    other = run.model_copy(update={"mode": "gloo", "symptom": "collective_timeout"})
    assert rendered(run_page(run, other))["heading"].split() == [
        *f"{HOSTILE}: simulated and gloo disagree".split()
    ]


def test_trace_has_a_thread_for_each_rank_with_its_steps():
    events = json.loads(perfetto_trace(simulate("rank0-slow-load", spans=True)))["traceEvents"]
    names = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    slices = {(e["tid"], e["name"]): e["dur"] for e in events if e["ph"] == "X"}
    assert {f"rank {rank}" for rank in range(16)} <= set(names)
    assert slices[names["rank 0"], "load_model"] == 605_000_000
    assert slices[names["rank 9"], "broadcast"] == 600_000_000


def test_spans_cover_a_skipped_loop_without_gap_or_overlap():
    run = simulate("slow-link", spans=True)
    spans = [span for span in run.spans if span.rank == 3]
    assert len(spans) < 50
    assert [span.start_s for span in spans[1:]] == [span.end_s for span in spans[:-1]]
    assert spans[-1].end_s == run.ended_at_s
