"""What every command's settings are built from. Nothing in this package imports PyTorch, so `--help` is quick."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from heatproof.errors import InputError, choose, read_number, unknown

T = TypeVar("T")


def option(default: Any, description: str, flag: str | None = None, **limits: Any) -> Any:
    """Declare a setting. `flag` is its name on the command line, where that is not the field's own."""
    return Field(default, description=description, json_schema_extra={"flag": flag}, **limits)


def one_of(kind: str, table: str) -> AfterValidator:
    """A name from the table at `module:NAME`, which is imported only when there is a name to check."""

    def check(name: str) -> str:
        module, _, attribute = table.partition(":")
        choose(kind, name, getattr(import_module(f"heatproof.{module}"), attribute))
        return name

    return AfterValidator(check)


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return () if value == "none" else [part.strip() for part in value.split(",")]
    return value.tolist() if hasattr(value, "tolist") else value


Number = Annotated[
    float, Field(allow_inf_nan=False), BeforeValidator(lambda v: read_number(v) if isinstance(v, str) else v)
]
"""Also read from text such as 8/255."""
Positive = Annotated[Number, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Several = Annotated[tuple[T, ...], BeforeValidator(_listed)]
"""Also read from text such as a,b or none."""


class Settings(BaseModel):
    """One command's options, the same on the command line, in Python and in a study file."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def of(cls, values: Mapping[str, Any], spell: Callable[[str], str] = str) -> Self:
        """Validate `values`. An error names the option as `spell` writes it."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = max(error.errors(), key=lambda each: each["type"] == "value_error")
            name = spell(str(fault["loc"][0])) if fault["loc"] else None
            if fault["type"] == "value_error":
                cause = str(fault["ctx"]["error"])
                raise InputError(f"In {name}: {cause}" if name else cause) from None
            cause = fault["msg"].replace("Input should", "must").replace("valid tuple", "list")
            raise InputError(f"{name} {cause}, but is {fault['input']!r}.") from None

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, values: Any) -> Any:
        for name in values if isinstance(values, Mapping) else ():
            if name not in cls.model_fields:
                raise unknown("option", name, cls.model_fields)
        return values

    def given(self, group: type["Settings"] | None = None) -> dict[str, Any]:
        """The options that were set, as keywords for a Python call. `group` keeps only its own."""
        return {name: getattr(self, name) for name in self.model_fields_set & (group or type(self)).model_fields.keys()}

    def key(self) -> str:
        """A hash of every setting that bears on the result. A file or a tensor counts by its contents."""
        values = {name: _contents(value) for name, value in self if name != "device"}
        return hashlib.sha256(json.dumps(values, sort_keys=True, default=_name).encode()).hexdigest()


class RunSettings(Settings):
    limit: Count | None = option(None, "Use a seeded sample of this many images.")
    seed: int = option(0, "Equal seeds give equal results.")
    device: Annotated[str | None, BeforeValidator(lambda device: device if device is None else str(device))] = option(
        None, "cpu, cuda or cuda:N. By default, a GPU if there is one."
    )


class WindowSettings(RunSettings):
    window: Annotated[tuple[Number, Number], BeforeValidator(_listed)] | None = option(
        None, "For TIFF and DICOM: the intensities that become black and white, as LOW,HIGH."
    )


class InputSettings(WindowSettings):
    """The keywords of `prepare`."""

    label: int | str | None = option(None, "For a multi-label model: the label whose yes-or-no decision is meant.")


def _contents(value: Any) -> Any:
    if isinstance(value, str | os.PathLike) and os.path.isfile(value):
        return hashlib.sha256(Path(value).read_bytes()).hexdigest()
    return value.tolist() if hasattr(value, "tolist") else value


def _name(value: Any) -> str:
    """Code of the user's own can be told apart only by name."""
    return getattr(value, "name", None) or getattr(value, "__qualname__", type(value).__qualname__)
