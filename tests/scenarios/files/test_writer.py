from hypothesis import example, given
from hypothesis import strategies as st

from hangsim.scenarios.files.document import parse
from hangsim.scenarios.files.writer import to_yaml

LAID_OUT = """\
# Assumed:
#
# - Two ranks.
cluster: {nodes: 2}
groups:
  first: [0]
  tp: {size: 2}
program:
  - {op: init}
  - op: loop
    times: 3
    body:
      - {op: barrier, wait: false}
"""


def test_each_section_group_and_step_has_a_line_and_blanks_have_none():
    loop = {"op": "loop", "times": 3, "body": [{"op": "barrier", "wait": False, "group": None}]}
    document = {
        "cluster": {"nodes": 2},
        "stack": {"env": {}},
        "groups": {"first": [0], "tp": {"size": 2}},
        "program": [{"op": "init"}, loop],
        "faults": [],
    }
    assert to_yaml(document, ["Assumed:", "", "- Two ranks."]) == LAID_OUT


@given(st.text() | st.text("a0 :,?-#&*!|>%@`'\"[]{}~<=\\\n\t"))
@example("null")
@example("?a")
@example("2.10")
@example("0-1016:8")
@example("a\N{NO-BREAK SPACE}b\x1b[2J\udc80")
@example("x}\nfaults: [{fault: kill}]")
def test_users_text_is_read_back_as_it_was(text):
    document = {"description": text, "program": [{"key": text, "op": "store_set"}, {"key": text}]}
    assert parse(to_yaml(document), "job.yaml").data == document


def test_comment_cannot_add_to_the_scenario():
    assert parse(to_yaml({"name": "a"}, ["one\rseed: 1\nhorizon: 2"]), "").data == {"name": "a"}
