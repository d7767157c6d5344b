from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from heatproof.cli.options import Output
from heatproof.errors import InputError


def report(
    runs: Annotated[list[Path], Argument(help="Run folders.")],
    out: Annotated[Path | None, Option(help="An .html file or a folder. By default, RUN/report.html.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a page that is already there.")] = False,
) -> None:
    """Rebuild the page of one run folder, or compare several."""
    from jinja2 import UndefinedError

    from heatproof.report.page import render, render_comparison
    from heatproof.runs.reading import open_run
    from heatproof.runtime.files import write_text

    records = {str(run): open_run(run) for run in runs}
    own_page = runs[0] / "report.html" if len(records) == 1 else None
    page = out or own_page or Output().folder("comparison")
    page = page if page.suffix == ".html" else page / "report.html"
    if page != own_page and page.name == "report.html" and page.with_name("results.json").exists():
        raise InputError(f"{page} belongs to another run. Choose another --out.")
    if page != own_page and page.exists() and not overwrite:
        raise InputError(f"{page} already exists. Choose another --out, or pass --overwrite.")
    try:
        text = render(*records.values()) if own_page else render_comparison(records)
    except (UndefinedError, KeyError) as error:
        raise InputError(
            f"A run folder is incomplete: its results.json or pictures.npz lacks a part ({error})."
        ) from error
    write_text(page, text)
    print(f"Report: {page}")
