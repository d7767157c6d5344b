"""CSV files in which users' text stays text."""

from pathlib import Path

import pandas as pd

from heatproof.runtime.files import replacing


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    safe = {name: table[name].map(as_text) for name in table.select_dtypes(exclude=["number", "bool"])}
    flags = {name: table[name].astype("int8") for name in table.select_dtypes("bool")}
    with replacing(path) as scratch:
        table.assign(**safe, **flags).to_csv(scratch, index=False, float_format="%.6g", errors="backslashreplace")
