"""Reading a study file or a preset."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from heatproof.attacks.recipes import get_attack
from heatproof.attacks.targets import THRESHOLDS, make_target
from heatproof.data.sources import has_splits, is_standard
from heatproof.data.tables import read_text
from heatproof.defenses.table import get_defense
from heatproof.errors import InputError, choose, unknown
from heatproof.explainers.table import get_explainer
from heatproof.extraction.countermeasures import MAP_ATTACKS, map_treatment
from heatproof.models.architectures import is_built_in
from heatproof.models.loading import CHECKPOINT_SUFFIXES
from heatproof.models.zoo import build
from heatproof.settings.study import Options, Study

PRESETS = Path(__file__).parent / "presets"


def _check_model(name: str) -> None:
    if not (name == "example" or is_built_in(name) or ":" in name or Path(name).is_absolute()):
        build({"name": name}, False)  # refuses it, and lists the forms that a model takes


CHECKS: dict[str, Callable[[str], object]] = {
    "model": _check_model,
    **dict.fromkeys(["weights", "data", "test_data", "unlabelled"], str),
    **dict.fromkeys(["explainer", "explainers"], lambda name: name == "none" or get_explainer(name)),
    **dict.fromkeys(["target", "targets"], lambda name: make_target(name, (8, 8))),
    "backbone": lambda name: None if name == "none" else _check_model(name),
    "defense": get_defense,
    "recipe": get_attack,
    "serve": lambda name: name in MAP_ATTACKS or map_treatment(name, None, 1),
}
"""The keys that hold a name or a path, each with what refuses a bad one."""


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml") if not path.stem.startswith("_"))


def read_study(source: str, scale: str | None = None, model: Options | None = None) -> Study:
    """`source` is a file or a preset's name. `model` takes the place of the study's models."""
    path = Path(source).expanduser()
    if source in preset_names():
        values, scale = _parse(PRESETS / f"{source}.toml"), scale or "small"
        values["scales"] = _merged(_parse(PRESETS / "_scales.toml"), values.get("scales", {}))
    elif path.suffix.lower() == ".toml":
        values = _parse(path)
    else:
        raise unknown("study", source, [*preset_names(), "a .toml file"])
    scales = values.pop("scales", {})
    if not isinstance(scales, dict) or not all(isinstance(each, dict) for each in scales.values()):
        raise InputError(f"In {source}, scales must hold tables, as in [scales.quick].")
    if not (values := _merged(values, choose("scale", scale, scales)) if scale else values):
        raise InputError(f"{source} is empty. Give it an [audit], [defenses] or [extraction] table.")
    for section, defaults in (("defenses", "training"), ("extraction", "leak")):
        tables, shared = values.get(section, {}), values.get(defaults, {})
        for name, table in tables.items() if isinstance(tables, dict) else ():
            if isinstance(table, dict) and isinstance(shared, dict):
                tables[name] = ({"defense": name} if section == "defenses" else {}) | shared | table
    values = _resolved({"name": path.stem} | values, path.parent, source)
    if model:
        values["models"] = _resolved({"model": model}, Path.cwd(), "the options")
    try:
        study = Study.model_validate(values)
    except ValidationError as error:
        fault = max(error.errors(), key=lambda each: each["type"] == "value_error")
        where = ".".join(str(part) for part in fault["loc"] if "[" not in str(part)) or "the top level"
        raise InputError(f"In {source}, at {where}: {fault['msg'].removeprefix('Value error, ')}") from error
    for name, table in study.models.items():
        if table.test_data in (None, table.data) and not has_splits(table.data):
            raise InputError(f"The data of {name!r} is for training and searches, so a separate `test_data` is needed.")
    return study


def _parse(path: Path) -> Any:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def _merged(base: Options, changes: Options) -> Options:
    """Tables are merged key by key, except that `models` is replaced whole."""
    both = [key for key in changes if key != "models" and all(isinstance(d.get(key), dict) for d in (base, changes))]
    return base | changes | {key: _merged(base[key], changes[key]) for key in both}


def _resolved(value: Any, folder: Path, source: str, where: tuple[str, ...] = ()) -> Any:
    """The same tables with every name checked, and every path taken as relative to `folder`."""
    if isinstance(value, dict) and (len(where) < 3 or where[-1] not in CHECKS):
        return {key: _resolved(item, folder, source, (*where, key)) for key, item in value.items()}
    if where[-1] not in CHECKS or value is None:
        return value
    try:
        if where[-1] in ("explainers", "targets", "serve", "backbone"):
            names = value if isinstance(value, list) else [] if value == "none" else [value]
            return [_checked(where[-1], name, folder) for name in names]
        return _checked(where[-1], value, folder)
    except InputError as error:
        raise InputError(f"In {source}, at {'.'.join(where)}: {error}") from error


def _checked(key: str, name: object, folder: Path) -> str:
    if not isinstance(name, str) or not name:
        raise InputError(f"Expected a name or a path in quotes, but found {name!r}.")
    CHECKS[key](located := _located(name, folder))
    return located


def _located(text: str, folder: Path) -> str:
    if is_standard(text) or text in THRESHOLDS:
        name, _, root = text.partition(":")
        return f"{name}:{(folder / Path(root).expanduser()).resolve()}" if root else text
    head, colon, tail = text.rpartition(":") if ".py:" in text else (text, "", "")
    path = folder / Path(head).expanduser()
    is_file_name = head.endswith((".py", ".npz", ".csv", *CHECKPOINT_SUFFIXES))
    return f"{path.resolve()}{colon}{tail}" if is_file_name or path.exists() else text
