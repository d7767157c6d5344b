"""Options that several commands share, and how their text is read."""

import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from heatproof.errors import InputError, read_number

if TYPE_CHECKING:
    from heatproof.models.classifier import Classifier


_INPUT, _RUN = "Model and data", "Run"
_MODELS = (
    "resnet20…, timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, module:factory, heatproof's .safetensors, "
    "or example."
)
_SETS = (
    "An .npz file, a folder of images, a CSV list, example, or cifar10, cifar100, mnist, fashion-mnist "
    "(add :FOLDER if on disk)."
)

Model = Annotated[str | None, Option(help=_MODELS, rich_help_panel=_INPUT)]
Weights = Annotated[Path | None, Option(help="A checkpoint for that architecture.", rich_help_panel=_INPUT)]
Mean = Annotated[str | None, Option(help="Per channel, where the model does not say.", rich_help_panel=_INPUT)]
Std = Mean
Layer = Annotated[str | None, Option(help="The layer to explain. Found unaided.", rich_help_panel=_INPUT)]
Classes = Annotated[str | None, Option(help="Class names in order: a,b,c or a file of lines.", rich_help_panel=_INPUT)]
Size = Annotated[str | None, Option(help="Resize pictures to this, as 224 or HEIGHTxWIDTH.", rich_help_panel=_INPUT)]
Data = Annotated[str | None, Option(help=_SETS, rich_help_panel=_INPUT)]
Limit = Annotated[int | None, Option(help="Use a seeded sample of this many images.", rich_help_panel=_INPUT)]
Out = Annotated[Path | None, Option(help="The run folder. By default a new one under runs/.", rich_help_panel=_RUN)]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a run that is already there.", rich_help_panel=_RUN)]
Seed = Annotated[int, Option(help="Equal seeds give equal results.", rich_help_panel=_RUN)]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.", rich_help_panel=_RUN)]
Ray = Annotated[str | None, Option(help="Run on the Ray cluster at this address, or `local`.", rich_help_panel=_RUN)]
FailIf = Annotated[list[str] | None, Option(help='Exit with 1 if, say, "fooling_rate>0.05".', rich_help_panel=_RUN)]
Explainer = Annotated[str, Option(help="One from `heatproof names`, or file.py:function.")]
Eps = Annotated[str, Option(help="How far a pixel in [0, 1] may change.")]
Target = Annotated[str, Option(help="The map to draw: square, left-half, right-half or an image file.")]
Tau = Annotated[float | None, Option(help="The MSE under which a map shows the target.")]
Recipe = Annotated[str, Option(help="auto, or paper for the published settings.")]
Epochs = Annotated[float | None, Option(help="By default, the recipe's.")]
Rate = Annotated[float | None, Option(help="The learning rate. By default, the recipe's.")]
BatchSize = Annotated[int | None, Option(help="By default, chosen to fit memory.", rich_help_panel=_RUN)]
Mirror = Annotated[bool | None, Option(help="Train on mirrored images too. By default, only if they are in colour.")]


def numbers(name: str, text: str) -> list[float]:
    try:
        return [read_number(part) for part in text.split(",")]
    except InputError as error:
        raise InputError(f"In {name}: {error}") from error


def number(name: str, text: str) -> float:
    values = numbers(name, text)
    if len(values) > 1:
        raise InputError(f"{name} takes one number, with a point for decimals, but got {text!r}.")
    return values[0]


def out_folder(out: Path | None, kind: str) -> Path:
    """A default name ends in a mark of the command, by which the same command finds its unfinished run."""
    from heatproof.runs.folder import is_resumable

    mark = f"{zlib.crc32(repr(sys.argv[1:]).encode()):08x}"
    earlier = [out] if out else [path.with_suffix("") for path in sorted(Path("runs").glob(f"{kind}-*-{mark}.partial"))]
    if unfinished := next(filter(is_resumable, earlier), None):
        print(f"Going on with the unfinished run for {unfinished}.", file=sys.stderr)
    return unfinished or out or Path("runs", f"{kind}-{datetime.now():%Y%m%d-%H%M%S}-{mark}")


@dataclass(frozen=True)
class Subject:
    """The model and data options."""

    model: Model = None
    weights: Weights = None
    data: Data = None
    mean: Mean = None
    std: Std = None
    layer: Layer = None
    classes: Classes = None
    size: Size = None

    @property
    def files(self) -> tuple[object, ...]:
        return self.model, self.weights, self.data

    def load(self) -> tuple["Classifier", str]:
        """The model, and the data's name."""
        from heatproof.models.loading import load

        self.require_both()
        return load(self.model or "example", self.weights, **self.overrides()), self.data or "example"

    def overrides(self) -> dict[str, Any]:
        """The keywords of `heatproof.load`."""
        from heatproof.data.tables import read_text

        sides, classes = self.size.lower().split("x") if self.size else [], self.classes
        if len(sides) > 2 or not all(side.isdecimal() for side in sides):
            raise InputError(f"Cannot read --size {self.size!r}. Write 224, or 224x320 for the height and width.")
        names = classes and (classes.split(",") if "," in classes else read_text(Path(classes)).splitlines())
        return {
            "mean": numbers("--mean", self.mean) if self.mean else None,
            "std": numbers("--std", self.std) if self.std else None,
            "layer": self.layer,
            "classes": [name.strip() for name in names if name.strip()] if names else None,
            "size": (int(sides[0]), int(sides[-1])) if sides else None,
        }

    def require_both(self) -> None:
        if self.model and not self.data:
            raise InputError("--model needs --data: your own images, or `example` for the bundled Fashion-MNIST ones.")
        if not self.model and (self.weights or self.data not in (None, "example", "fashion-mnist")):
            raise InputError(
                "--data and --weights need --model: your own, or `example` for the bundled Fashion-MNIST CNN."
            )


def with_subject(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no option groups, so this spells the first parameter out as the fields of `Subject`."""
    shared, own = signature(Subject).parameters, list(signature(command).parameters.values())[1:]

    @wraps(command)
    def spelt_out(**given: Any) -> None:
        command(Subject(**{name: given.pop(name) for name in shared}), **given)

    parameters = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in (*shared.values(), *own)]
    vars(spelt_out)["__signature__"] = Signature(parameters)
    spelt_out.__annotations__ = {each.name: each.annotation for each in parameters}
    return spelt_out
