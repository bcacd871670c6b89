"""The command line: arguments in, one call, results out."""

import io
import sys
from collections.abc import Sequence

import typer

from jaxlogreg.cli.common import BAD_INPUT, complain
from jaxlogreg.cli.inspection import gradcheck, optimizers
from jaxlogreg.cli.models import fit, predict
from jaxlogreg.cli.studies import report, run
from jaxlogreg.study.plugins import blame

app = typer.Typer(
    help="Logistic regression on JAX. To see it work: jaxlogreg run quickstart",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run, fit, predict, gradcheck, optimizers, report):
    app.command()(command)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code. Only a fault of ours shows a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale's encoding may lack a label.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        typer.main.get_command(app).main(argv, prog_name="jaxlogreg")
    except SystemExit as stop:
        return int(stop.code or 0)
    except Exception as error:
        message = blame(error) or _as_bad_input(error)
        if message is None:
            raise
        complain(message)
        return BAD_INPUT
    return 0


def _as_bad_input(error: Exception) -> str | None:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | OSError | MemoryError):
        return str(error) or "out of memory"
    return None
