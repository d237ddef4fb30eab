"""A finding as a command to paste, and as a test to commit."""

import json
import os
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hangsim.scenarios import Fault, format_duration, parse_duration, parse_fault

from .result import Exploration, Weakness
from .trials.terms import PATIENCE, TrialTerms

_WIDTH = 88
_HEADER = '''"""Faults that this job has to withstand. `hangsim explore` found that it did not."""

from pathlib import Path

import pytest

'''
_FIXTURE = """

@pytest.fixture(autouse=True)
def in_the_jobs_folder(monkeypatch):
    monkeypatch.chdir({folder})
"""
_STOCK = '@pytest.mark.xfail(raises=AssertionError, reason="Any plain PyTorch job has this.")\n'
_PROMISES = {
    "silent_hang": "job_ends",
    "failed_recovery": "job_recovers",
    "wrong_result": "result_is_right",
    "false_success": "exit_status_is_true",
}


def inject_command(terms: TrialTerms, faults: Sequence[Fault], env: Mapping[str, str]) -> str:
    """It exits 1 for as long as the job has the weakness."""
    words = ["hangsim", "inject", "--fast-forward", "--patience", format_duration(terms.patience_s)]
    for name, value in _options(terms).items():
        for each in value if isinstance(value, list) else [value]:
            words += [f"--{name.replace('_', '-')}", *([] if each is True else [str(each)])]
    for fault in faults:
        words += ["--fault", str(fault)]
    return shlex.join([*words, "--", *terms.command_with(env)])


def tests_for(exploration: Exploration, terms: TrialTerms, path: Path) -> str:
    """A pytest file that is to be saved there. It runs the job from the present folder."""
    options = _options(terms)
    if terms.patience_s != parse_duration(PATIENCE):
        options["patience"] = format_duration(terms.patience_s)
    cure = next((each.env for each in exploration.findings if each.env), {})
    here = os.path.relpath(os.getcwd(), os.path.realpath(path.absolute().parent))
    folder = "Path(__file__).parent" + (f" / {_literal(here)}" if here != "." else "")
    text = _HEADER + _assigned("COMMAND", "[]", map(_literal, terms.command))
    pairs = (f"{_literal(name)}: {_literal(value)}" for name, value in options.items())
    text += _assigned("OPTIONS", "{}", pairs)
    if cure:
        text += "# Without this, stock torchrun fails most restarts before your own code runs.\n"
        pairs = (f"{_literal(name)}: {_literal(value)}" for name, value in cure.items())
        text += _assigned("RESTARTS", "{}", pairs)
    text += _FIXTURE.format(folder=folder)
    names: Counter[str] = Counter()
    for finding in exploration.findings:
        names[name := _name(finding)] += 1
        text += _test(finding, name + f"_{names[name]}" * (names[name] > 1))
    return text if exploration.findings else text + _healthy_test()


def _options(terms: TrialTerms) -> dict[str, object]:
    given = {
        "fake_gpus": terms.fake_gpus,
        "backend": terms.backend,
        "same": list(terms.same),
        "check": terms.check,
        "rerun": terms.rerun,
    }
    return {name: value for name, value in given.items() if value}


def _name(finding: Weakness) -> str:
    fault = parse_fault(finding.fault)
    moment = "a_step" if fault.optimizer_step else fault.at
    return f"test_{_PROMISES[finding.kind]}_after_{fault.fault}_at_{moment}"


def _test(finding: Weakness, name: str) -> str:
    paragraphs = (f"{finding.where}: {finding.explanation}", finding.advice)
    comment = "    #\n".join(map(_comment, paragraphs))
    faults = [_literal(each) for each in (finding.after_fault, finding.fault) if each]
    arguments = "env=RESTARTS, " * bool(finding.env) + "stock=True, " * finding.stock
    return (
        f"\n\n{_STOCK * finding.stock}def {name}(faultinject):\n{comment}"
        + textwrap.indent(_assigned("faults", "[]", faults, _WIDTH - 4), "    ")
        + f"    faultinject.withstand(COMMAND, faults, {arguments}**OPTIONS)\n"
    )


def _healthy_test() -> str:
    return (
        "\n\ndef test_completes_with_no_fault(faultinject):\n"
        "    # The search had no finding.\n"
        "    faultinject.withstand(COMMAND, [], **OPTIONS)\n"
    )


def _comment(text: str) -> str:
    """No character of a job's own words can end the comment."""
    plain = "".join(each if each.isprintable() else " " for each in text)
    lines = textwrap.wrap(plain, _WIDTH - 6, break_on_hyphens=False)
    return "".join(f"    # {line}\n" for line in lines)


def _assigned(name: str, brackets: str, items: Iterable[str], width: int = _WIDTH) -> str:
    """Laid out as the usual formatters would leave it."""
    listed = list(items)
    line = f"{name} = {brackets[0]}{', '.join(listed)}{brackets[1]}\n"
    lines = "".join(f"    {each},\n" for each in listed)
    return line if len(line) <= width else f"{name} = {brackets[0]}\n{lines}{brackets[1]}\n"


def _literal(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    is_plain = isinstance(value, str) and value.isprintable()
    return json.dumps(value, ensure_ascii=False) if is_plain else ascii(value)
