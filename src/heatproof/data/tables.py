"""CSV files as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path

from heatproof.errors import InputError

Rows = dict[int, dict[str, str]]
END = "\x1a"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from error


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def read_table(path: Path, key_columns: Collection[str]) -> tuple[dict[str, str], Rows]:
    """Column keys to their names as written, and rows by line number.

    The header is the first row that names one of `key_columns`; that also settles the delimiter.
    """
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(f"{text}\n{END}"), delimiter=delimiter, skipinitialspace=True)
        try:
            numbered = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(f"Line {reader.line_num} of {path} is not valid CSV: {error}") from error
        rows = {line: row for line, row in numbered[:-1] if any(row)}
        for start, cells in rows.items():
            if any(column_key(cell) in key_columns for cell in cells):
                if numbered[-1][1] != [END]:
                    raise InputError(f"Line {numbered[-2][0] + 1} of {path} opens a quote that is never closed.")
                return _named(path, cells, {line: row for line, row in rows.items() if line > start and row != cells})
    raise InputError(f"{path} needs a header row with a {next(iter(key_columns))!r} column.")


def _named(path: Path, cells: list[str], body: dict[int, list[str]]) -> tuple[dict[str, str], Rows]:
    header = [column_key(cell) for cell in cells]
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise InputError(f"{path} has two columns of the same name: {', '.join(names)}.")
    for line, row in body.items():
        if any(row[len(header) :]):
            raise InputError(f"Line {line} of {path} has more cells than the header. Quote cells that hold a comma.")
    columns = {key: cell for key, cell in zip(header, cells) if key}
    return columns, {line: dict(zip(header, row + [""] * len(header))) for line, row in body.items()}
