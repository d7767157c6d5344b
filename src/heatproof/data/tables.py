"""CSV files as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path

from heatproof.errors import InputError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from error


def read_table(path: Path, key_columns: Collection[str]) -> tuple[list[str], dict[int, dict[str, str]]]:
    """Column names in lower case without spaces, and rows by line number.

    The header is the first row that names one of `key_columns`; that also settles the delimiter.
    """
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            numbered = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(f"Line {reader.line_num} of {path} is not valid CSV: {error}") from error
        rows = {line: row for line, row in numbered if any(row)}
        for start, cells in rows.items():
            header = [re.sub(r"[\s_-]", "", cell).lower() for cell in cells]
            if any(name in key_columns for name in header):
                body = {line: row for line, row in rows.items() if line > start and row != cells}
                return _named(path, header, body)
    raise InputError(f"{path} needs a header row with a {next(iter(key_columns))!r} column.")


def _named(path: Path, header: list[str], body: dict[int, list[str]]) -> tuple[list[str], dict[int, dict[str, str]]]:
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise InputError(f"{path} has two columns of the same name: {', '.join(names)}.")
    for line, row in body.items():
        if any(row[len(header) :]):
            raise InputError(f"Line {line} of {path} has more cells than the header. Quote cells that hold a comma.")
    return names, {line: dict(zip(header, row + [""] * len(header))) for line, row in body.items()}
