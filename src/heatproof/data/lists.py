"""CSV lists of images and their labels, as people write them and as competitions ship them."""

import os
import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from heatproof.data.classnames import whole_number
from heatproof.data.files import from_files, subfolders, walk
from heatproof.data.folders import is_image
from heatproof.data.imageset import UNKNOWN, ImageSet, readable
from heatproof.data.labels import LABEL_FIELDS, is_metadata, labelled
from heatproof.data.multilabel import may_list_findings
from heatproof.data.splits import SPLITS, find_splits, pick_split, split_in
from heatproof.data.tables import Rows, read_table
from heatproof.data.windows import Window
from heatproof.errors import InputError, listing

PATH_COLUMNS = (
    *("path", "file", "filename", "filepath", "imagepath", "image", "filepaths", "imgpath", "imagefile", "images"),
    *("imagename", "imageid", "imageindex", "img", "imgname", "imgid", "isicid", "idcode", "id"),
    *("sopinstanceuid", "studyinstanceuid"),
)
SPLIT_COLUMNS = ("split", "subset", "set", "dataset", "partition", "phase", "usage")
MISSING = ("", "nan", "na", "n/a", "null", "inf", "?", "-", "#n/a", "#div/0!", "#value!", "#ref!")
ANSWERS = {"true": 1, "yes": 1, "false": 0, "no": 0} | dict.fromkeys(MISSING, UNKNOWN)
NEVER_LABELS = re.compile(r"(.*[\s_-])?(id|index|k?fold|sex|gender)|patientid|unnamed.*", re.IGNORECASE)
SEARCH_DEPTH = 3


def from_csv(path: Path, split: str, window: Window | None, need_labels: bool) -> ImageSet:
    header, rows = read_table(path, PATH_COLUMNS)
    if not rows:
        raise InputError(f"There are no images in {path}, only a header.")
    path_column = next(name for name in PATH_COLUMNS if name in header)
    source, hint, training = readable(path.name), split_in(path.stem), Rows()
    split_column, splits = _split_column(header, rows)
    if splits:
        taken = pick_split(splits, split, source)
        source, hint = f"{source} ({taken})", SPLITS[taken]
        training = {line: row for line, row in rows.items() if SPLITS[row[split_column].lower()] == "train"}
        rows = {line: row for line, row in rows.items() if SPLITS[row[split_column].lower()] == hint}
    for line, row in rows.items():
        if not row[path_column]:
            raise InputError(f"Line {line} of {path} has no {header[path_column]}.")
    others = {key: name for key, name in header.items() if key not in (path_column, split_column)}
    columns, known = [], rows | training  # a small held-out split may not show which labels there are
    with suppress(*() if need_labels else (InputError,)):
        columns = _label_columns(others, known, path)
    names = _locate({line: row[path_column].replace("\\", "/") for line, row in rows.items()}, path, hint)
    data = from_files(path.parent, names, source, window)
    if columns:
        data = _with_labels(replace(data, positions=torch.arange(len(known))), {k: header[k] for k in columns}, known)
        data = data.subset(slice(len(rows)))
    if need_labels:
        _require_one_label_each(data, list(rows), path)
    return data


def list_splits(path: Path) -> dict[str, str]:
    return _split_column(*read_table(path, PATH_COLUMNS))[1]


def _split_column(header: dict[str, str], rows: Rows) -> tuple[str, dict[str, str]]:
    for column in (name for name in SPLIT_COLUMNS if name in header):
        values = {row[column].lower() for row in rows.values()}
        if values <= SPLITS.keys():
            splits = find_splits(values)
            return column, splits if len(splits) > 1 else {}
        if len(find_splits(values)) > 1:
            line, row = next((line, row) for line, row in rows.items() if row[column].lower() not in SPLITS)
            raise InputError(f"Line {line} has {row[column]!r} under {header[column]!r}. Write train, val or test.")
    return "", {}


def _label_columns(header: dict[str, str], rows: Rows, path: Path) -> list[str]:
    """The one column of labels, or else those that hold only yes and no."""
    if column := next((name for name in LABEL_FIELDS if name in header), None):
        cells = [row[column] for row in rows.values()]
        numbered = all(cell.lower() in MISSING or whole_number(cell) is not None for cell in set(cells))
        missing = MISSING if numbered else () if may_list_findings(set(cells)) else ("",)
        for line, cell in zip(rows, cells):
            if cell.lower() in missing:
                raise InputError(f"Line {line} of {path} has no {header[column]}. Give it one, or remove the line.")
        return [column]
    answers = {key: [_answer(row[key]) for row in rows.values()] for key in header}
    answers = {key: values for key, values in answers.items() if not NEVER_LABELS.fullmatch(header[key])}
    binary = [key for key, values in answers.items() if None not in values and any(row[key] for row in rows.values())]
    unclear = [key for key in answers if key not in binary and not is_metadata(header[key])]
    for key in unclear:  # one slip must not turn a label into metadata
        slips = [line for line, value in zip(rows, answers[key]) if value is None]
        if binary and 0 < len(slips) <= len(rows) / 4 and {0, 1} <= set(answers[key]):
            raise InputError(
                f"Line {slips[0]} of {path} has {rows[slips[0]][key]!r} under {header[key]!r}. "
                "Write 0 or 1, or remove the column if it is no label."
            )
    if len(binary) > 1 or (binary and not unclear and set(answers[binary[0]]) == {0, 1}):
        return binary
    unnamed = [row[""] for row in rows.values() if row.get("")]
    is_row_count = unnamed in ([str(start + at) for at in range(len(unnamed))] for start in (0, 1))
    if binary or unclear or not is_row_count:
        found = listing(header.values()) or "a column without a name"
        raise InputError(f"{path} has no 'label' column, only {found}. Rename one, or keep only the paths.")
    return []


def _with_labels(data: ImageSet, columns: dict[str, str], rows: Rows) -> ImageSet:
    first, names = next(iter(columns)), tuple(columns.values())
    if first in LABEL_FIELDS:
        data = labelled(data, [row[first] for row in rows.values()])
    else:
        data = labelled(data, [[_answer(row[key]) for key in columns] for row in rows.values()])
        data = replace(data, classes=names if len(names) > 1 else None, label_kind="names", label_columns=names)
    return data.noting(label_columns=listing(names, 20))


def _answer(cell: str) -> int | None:
    return number if (number := whole_number(cell)) in (1, 0, UNKNOWN) else ANSWERS.get(cell.lower())


def _require_one_label_each(data: ImageSet, lines: list[int], path: Path) -> None:
    first: dict[str, tuple[int, object]] = {}
    for row, label in enumerate(() if data.labels is None else data.labels.tolist()):
        line, earlier = first.setdefault(data.name(row), (lines[row], label))
        if earlier != label:
            raise InputError(
                f"Lines {line} and {lines[row]} of {path} give {data.name(row)} different labels. "
                "Keep one line, and write several findings as a|b."
            )


def _locate(names: dict[int, str], path: Path, split: str | None) -> list[str]:
    """Paths from the list's folder. Ids may lack their suffix and their folder."""
    home = path.parent
    if any(is_image(name) and os.path.isfile(home / name) for name in names.values()):
        index = _index([]) if all(os.path.isfile(home / name) for name in names.values()) else _index(_nearby(path))
        found = {
            line: [name] if os.path.isfile(home / name) else [f for f in index[_id(name)] if _plain(f) == _plain(name)]
            for line, name in names.items()
        }
    else:
        index = _index(_nearby(path))
        found = {line: _matches(name, home, index) for line, name in names.items()}
        found = _narrowed(found, split)
    for line, files in found.items():
        if not files:
            raise InputError(
                f"Line {line} of {path} names {names[line]}, which is not in the list's folder or one beside the list."
            )
        if len(files) > 1:
            raise InputError(f"Line {line} of {path} could mean any of {listing(files)}. Write the whole paths.")
    return [files[0] for files in found.values()]


def _nearby(path: Path) -> list[str]:
    """The images below the list's folder, and in the folders next to that which are named for images or for it."""
    home = path.parent.resolve()
    files = list(walk(home, SEARCH_DEPTH))
    for name in subfolders(home.parent) if not any(map(is_image, files)) else ():
        if name != home.name and (name == path.stem or split_in(name) or re.search("ima?g|photo|pict", name.lower())):
            files += [f"../{name}/{file}" for file in walk(home.parent / name, SEARCH_DEPTH - 1)]
    return list(filter(is_image, files))


def _index(files: list[str]) -> defaultdict[str, list[str]]:
    index = defaultdict(list)
    for file in sorted(files):
        index[_id(file)].append(file)
    return index


def _matches(name: str, home: Path, index: defaultdict[str, list[str]]) -> list[str]:
    if "/" in name and os.path.isfile(home / name):
        return [name]
    if "/" in name and os.path.isfile(home / ".." / name):  # the paths begin with the data set's own folder
        return [f"../{name}"]
    ending = "/" + _plain(name).removeprefix("./")
    return [
        file
        for file in index[_id(name)]
        if f"/{_plain(file if is_image(name) else os.path.splitext(file)[0])}".endswith(ending)
    ]


def _narrowed(found: dict[int, list[str]], split: str | None) -> dict[int, list[str]]:
    """Ids start again in each split's folder, so keep to the list's own split, or to the one folder that has all."""
    folders = {os.path.dirname(file) for files in found.values() for file in files}
    kept = {folder for folder in folders if split and split_in(folder) == split} or folders
    complete = {
        folder for folder in kept if all(folder in map(os.path.dirname, files) for files in found.values() if files)
    }
    return {
        line: [file for file in files if os.path.dirname(file) in (complete or kept)] for line, files in found.items()
    }


def _id(name: str) -> str:
    return _plain(os.path.basename(os.path.splitext(name)[0] if is_image(name) else name))


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
