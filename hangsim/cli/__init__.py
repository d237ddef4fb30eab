"""The `hangsim` command.

`commands` has a file for each command; the modules beside it hold the options, files and exit
statuses that they share. May import the rest of hangsim, and only `__main__` imports it.
"""

import codecs
import io
import json
import sys
from typing import Annotated

import typer

from hangsim.faultinject.errors import UnsupportedError
from hangsim.scenarios import ScenarioError

from .commands import (
    crosscheck,
    diagnose,
    doctor,
    explore,
    importing,
    inject,
    library,
    record,
    review,
    run,
    simulate,
)
from .output import BAD_INPUT, HOST_CANNOT, complain

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("simulate")(simulate.simulate)
app.command("run")(run.run)
app.command("crosscheck")(crosscheck.crosscheck)
# What follows the command's first word is the command's, even without a `--`.
_WRAPS_A_COMMAND = {"allow_interspersed_args": False}
app.command("inject", context_settings=_WRAPS_A_COMMAND)(inject.inject)
app.command("explore", context_settings=_WRAPS_A_COMMAND)(explore.explore)
app.command("record", context_settings=_WRAPS_A_COMMAND)(record.record)
app.command("import")(importing.import_job)
app.command("review")(review.review)
app.command("diagnose")(diagnose.diagnose)
app.command("doctor")(doctor.doctor)
app.command("list")(library.list_scenarios)
app.command("show")(library.show)
app.command("schema")(library.print_schema)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"hangsim {version('hangsim')}")
        raise typer.Exit


@app.callback()
def _hangsim(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Reproduce distributed PyTorch hangs. Start with: hangsim simulate rank0-slow-load"""


def _escaped(error: UnicodeError) -> tuple[str, int]:
    """What the locale cannot print, in the escapes that JSON reads back."""
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


def main() -> None:
    codecs.register_error("hangsim.escape", _escaped)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="hangsim.escape")
    try:
        app(prog_name="hangsim")
    except ScenarioError as error:
        complain(str(error))
        sys.exit(BAD_INPUT)
    except UnsupportedError as error:
        complain(str(error))
        sys.exit(HOST_CANNOT)
