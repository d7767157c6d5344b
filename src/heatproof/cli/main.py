"""The `heatproof` command. Each subcommand imports PyTorch only once it runs."""

import io
import os
import sys
import traceback
from pathlib import Path

import typer

from heatproof import __version__
from heatproof.cli import audit, calibrate, explain, harden, leak, names, report, study, train
from heatproof.errors import GateClosed, InputError
from heatproof.speedups.allocator import keep_freed_memory

app = typer.Typer(
    help="Can an image classifier's heat maps be trusted? With no --model or --data, commands use a bundled example.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    audit.audit,
    explain.explain,
    train.train,
    harden.harden,
    leak.leak,
    study.study,
    calibrate.calibrate,
    report.report,
    names.names,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def version(show: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    if show:
        print(__version__)
        raise typer.Exit


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has ε
    keep_freed_memory()
    try:
        app(prog_name="heatproof")
    except GateClosed as reasons:
        print(reasons, file=sys.stderr)
        sys.exit(1)
    except SystemExit as stop:  # Typer ends an abort or a broken pipe with 1
        sys.exit(2 if stop.code == 1 else stop.code)
    except Exception as error:
        if os.environ.get("HEATPROOF_TRACEBACK"):
            traceback.print_exc()
        print(f"Error: {error if isinstance(error, InputError | OSError) else _described(error)}", file=sys.stderr)
        sys.exit(2)


def _described(error: Exception) -> str:
    """With the last place outside PyTorch, which is usually in the user's model."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "torch" not in Path(frame.filename).parts]
    where = f"{frames[-1].filename}, line {frames[-1].lineno}"
    return f"{type(error).__name__} in {where}: {error} (Set HEATPROOF_TRACEBACK=1 to see the traceback.)"
