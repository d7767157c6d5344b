"""Progress bars and summaries."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import rich.markup
import rich.progress
import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from heatproof.errors import GateClosed
from heatproof.report.legend import legend
from heatproof.report.tables import Table
from heatproof.results.gate import Condition, closing_reasons
from heatproof.results.record import Record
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
            left = bar.tasks[0].time_remaining if done else None
            console.print(Text(f"{done:4.0%} {doing}" + (f", about {timedelta(seconds=left)} left" if left else "")))
            logged = done

    with bar:
        yield update


def show_table(table: Table, title: str | None = None) -> None:
    shown = rich.table.Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for number, heading in enumerate(table.header):
        shown.add_column(Text(heading), justify="right" if number else "left", no_wrap=not number)
    for name, cells in table.rows:
        shown.add_row(Text(name), *(Text(cell.text) for cell in cells))
    Console().print(shown)


def with_command(record: Record) -> Record:
    """So that a reviewer can repeat the run."""
    facts = {"command": shlex.join(["heatproof", *sys.argv[1:]]), "date": date.today().isoformat()}
    record.results.run = record.results.run.model_copy(update=facts)
    return record


def conclude(results: Any, out: Path, table: Table | None = None, gate: list[Condition] | None = None) -> None:
    """Print the outcome. `results` are a `Results`, and also `Gated` if there is a gate."""
    console = Console(soft_wrap=True)
    if table:
        show_table(table)
        console.print(Text("".join(f" {term}: {meaning}\n" for term, meaning in legend(table).items()), "dim"))
    for check in results.failed_checks:
        console.print(Text(f"Failed check ({check.name}): {check.message}", "red"))
    verdict = results.verdict
    console.print(Text(verdict.headline, "bold"), Text(verdict.happened))
    for name, answer in verdict.answers.items():
        console.print(Text(f"{name.capitalize()}?", "bold"), Text(answer.sentence))
    if verdict.answers:
        console.print(Text(verdict.tried))
    if verdict.level == "inconclusive":
        console.print(Text(verdict.next))
    console.print(Text(f"Report: {out / 'report.html'}"))
    if reasons := closing_reasons(gate or [], results):
        raise GateClosed("\n".join(f"--fail-if {reason}" for reason in reasons))
