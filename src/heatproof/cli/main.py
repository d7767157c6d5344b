"""The `heatproof` command. Each subcommand imports PyTorch only once it runs."""

import io
import sys

import typer

from heatproof import __version__
from heatproof.cli import audit, calibrate, explain, harden, leak, names, report, study, train
from heatproof.errors import InputError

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
    try:
        app(prog_name="heatproof")
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
