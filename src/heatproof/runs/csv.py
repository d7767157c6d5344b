"""CSV files in which users' text stays text."""

from pathlib import Path

import pandas as pd

from heatproof.metrics.figures import FIGURES
from heatproof.runtime.files import replacing

FORMULA = r"^(?='*\s*[=+\-@])"
"""Where an apostrophe keeps a spreadsheet from running the text."""
TEXT = ("image", "label_name", "clean_prediction_name", "prediction_name", "explained", "audit", "job")
FLAGS = {figure.flag for figure in FIGURES.values()} | {"blank", "signed", "prediction_as_wanted", "agrees"}


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Yes and no are written as 1 and 0."""
    text, flags = table.select_dtypes(exclude=["number", "bool"]), table.select_dtypes("bool")
    safe = {str(name): text[name].astype(object).replace(FORMULA, "'", regex=True) for name in text}
    with replacing(path) as scratch:
        table = table.assign(**safe, **{str(name): flags[name].astype("Int8") for name in flags})
        table.to_csv(scratch, index=False, float_format="%.6g", errors="backslashreplace")


def read_csv(path: Path) -> pd.DataFrame:
    """What `write_csv` was given. Stored runs may also spell yes and no as True and 1.0."""
    if not path.exists():
        return pd.DataFrame()
    table = pd.read_csv(path, dtype=dict.fromkeys([*TEXT, *FLAGS], str), keep_default_na=False, na_values=[""])
    flags = {name: table[name].isin(["1", "1.0", "True"]).astype("boolean") for name in FLAGS & set(table)}
    table = table.assign(**{str(name): values.mask(table[name].isna()) for name, values in flags.items()})
    return table.replace(FORMULA.replace("^", "^'"), "", regex=True)
