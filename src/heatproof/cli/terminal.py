"""Progress bars and summaries."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rich.markup
import rich.progress
import rich.table
import typer
from rich import box
from rich.console import Console
from rich.text import Text

from heatproof.report.tables import Table
from heatproof.results.gate import Condition, closing_reasons
from heatproof.runtime.progress import Progress


@contextmanager
def progress_bar() -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = *rich.progress.Progress.get_default_columns(), rich.progress.TimeElapsedColumn()
    bar = rich.progress.Progress(*columns, console=console, transient=True, speed_estimate_period=600)
    task = bar.add_task("preparing", total=1)
    logged = -1.0

    def update(doing: str, done: float) -> None:
        nonlocal logged
        bar.update(task, description=rich.markup.escape(doing), completed=done)
        if not console.is_terminal and not 0 <= done - logged < 0.1:  # a log gets a line for each tenth
            console.print(Text(f"{done:4.0%} {doing}"))
            logged = done

    with bar:
        yield update


def show_table(table: Table) -> None:
    shown = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for number, title in enumerate(table.header):
        shown.add_column(Text(title), justify="right" if number else "left", no_wrap=not number)
    for name, cells in table.rows:
        shown.add_row(Text(name), *(Text(cell.text) for cell in cells))
    Console().print(shown)


def conclude(
    results: dict[str, Any], out: Path, table: Table | None = None, gate: list[Condition] | None = None
) -> None:
    """Print the outcome, and exit with 1 if the gate closes."""
    console = Console(soft_wrap=True)
    if table:
        show_table(table)
    failed = [check for check in results.get("checks", ()) if not check["passed"]]
    for check in failed:
        console.print(Text(f"Failed check ({check['name']}): {check['message']}", "red"))
    verdict = results["verdict"]
    console.print(Text(verdict["headline"], "bold"), Text(verdict.get("happened", "")))
    console.print(Text(f"Report: {out / 'report.html'}"))
    reasons = closing_reasons(gate or [], results)
    for reason in reasons:
        Console(stderr=True, soft_wrap=True).print(Text(f"--fail-if {reason}", "red"))
    if reasons:
        raise typer.Exit(1)
