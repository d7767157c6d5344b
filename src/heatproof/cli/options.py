"""Command-line options, made from settings models."""

import sys
import zlib
from collections.abc import Callable
from datetime import datetime
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic.fields import FieldInfo
from typer import Option

from heatproof.errors import InputError
from heatproof.settings.base import RunSettings, Settings, option
from heatproof.settings.subject import LoadSettings, Sources

if TYPE_CHECKING:
    from heatproof.models.classifier import Classifier

Ray = Annotated[str | None, Option(help="Run on the Ray cluster at this address, or `local`.", rich_help_panel="Run")]
FailIf = Annotated[
    list[str] | None,
    Option(help='Exit with 1 unless the run rules this out, as in "verdict!=resisted".', rich_help_panel="Run"),
]


class Subject(LoadSettings, Sources):
    """The model and data of a command."""

    @property
    def files(self) -> tuple[object, ...]:
        return self.model, self.weights, self.data

    def load(self) -> tuple["Classifier", str]:
        """The model, and the data's name."""
        from heatproof.models.loading import load

        self.require_both()
        return load(self.model or "example", self.weights, **self.overrides()), self.data or "example"

    def overrides(self) -> dict[str, Any]:
        """The keywords of `heatproof.load`. A single class name is a file of names."""
        from heatproof.data.tables import read_text

        names = self.classes or ()
        lines = read_text(Path(names[0])).splitlines() if len(names) == 1 else names
        return self.given(LoadSettings) | ({"classes": [x.strip() for x in lines if x.strip()]} if names else {})

    def require_both(self) -> None:
        if self.model and not self.data:
            raise InputError("--model needs --data: your own images, or `example` for the bundled Fashion-MNIST ones.")
        if not self.model and (self.weights or self.data not in (None, "example", "fashion-mnist")):
            raise InputError(
                "--data and --weights need --model: your own, or `example` for the bundled Fashion-MNIST CNN."
            )


class Output(Settings):
    out: Path | None = option(None, "The run folder. By default, a new one under runs/.")
    overwrite: bool = option(False, "Replace a run that is already there.")

    def folder(self, kind: str) -> Path:
        """A default name ends in a hash of the command, by which the same command finds its unfinished run."""
        from heatproof.runs.folder import is_resumable

        mark = f"{zlib.crc32(repr(sys.argv[1:]).encode()):08x}"
        partial = sorted(Path("runs").glob(f"{kind}-*-{mark}.partial"))
        earlier = [self.out] if self.out else [path.with_suffix("") for path in partial]
        if unfinished := next(filter(is_resumable, earlier), None):
            print(f"Going on with the unfinished run for {unfinished}.", file=sys.stderr)
        return unfinished or self.out or Path("runs", f"{kind}-{datetime.now():%Y%m%d-%H%M%S}-{mark}")


PANELS = dict.fromkeys(Subject.model_fields, "Model and data") | dict.fromkeys(
    [*Output.model_fields, *RunSettings.model_fields], "Run"
)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one option for each field of its `Settings` parameters."""
    own = signature(command).parameters
    groups: dict[str, type[Settings]] = {
        name: each.annotation for name, each in own.items() if isinstance(each.annotation, type(Settings))
    }
    fields = {name: field for group in groups.values() for name, field in group.model_fields.items()}

    @wraps(command)
    def run(**given: Any) -> None:
        typed = {name: given.pop(name) for name in fields}
        typed["device"] = typed.get("device") or "auto"  # Python calls leave the model where it is
        for name, group in groups.items():
            values = {field: typed[field] for field in group.model_fields if typed[field] is not None}
            given[name] = group.of(values, lambda field: _flag(field, fields[field]))
        try:
            command(**given)
        except SystemExit as stop:  # it would otherwise choose the status, and so open or close a gate
            raise InputError(f"Your code called sys.exit({stop.code!r}) before the run had finished.") from stop

    parameters = [_parameter(*each) for each in fields.items()]
    parameters += [each.replace(kind=Parameter.KEYWORD_ONLY) for name, each in own.items() if name not in groups]
    vars(run)["__signature__"] = Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _flag(name: str, field: FieldInfo) -> str:
    extra = field.json_schema_extra
    return f"--{(isinstance(extra, dict) and extra['flag']) or name.replace('_', '-')}"


def _parameter(name: str, field: FieldInfo) -> Parameter:
    """Options arrive as text, or as None where they were not given, and the settings model reads them."""
    flag, is_switch = _flag(name, field), field.annotation in (bool, bool | None)
    default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    declared = Option(
        f"{flag}/--no-{flag[2:]}" if is_switch and default is not False else flag,
        help=field.description,
        metavar=" ",
        show_default=False if is_switch or default in (None, "") else str(default),
        rich_help_panel=PANELS.get(name),
    )
    kind: Any = Annotated[bool | None if is_switch else str | None, declared]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind)
