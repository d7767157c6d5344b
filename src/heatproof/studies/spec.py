"""The study file, validated."""

import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from heatproof.attacks.goals import GOALS, STRATEGIES
from heatproof.attacks.targets import THRESHOLDS, make_target
from heatproof.data.sources import has_splits, is_standard
from heatproof.data.tables import read_text
from heatproof.defenses.table import get_defense
from heatproof.errors import InputError, choose, read_number, unknown
from heatproof.explainers.table import get_explainer
from heatproof.extraction.adversary import MAP_BUILDERS
from heatproof.extraction.countermeasures import MAP_ATTACKS, map_treatment
from heatproof.extraction.methods import METHODS
from heatproof.models.loading import CHECKPOINT_SUFFIXES

PRESETS = Path(__file__).parent / "presets"


def _located(text: str, info: ValidationInfo) -> str:
    """Paths in a study file are relative to it."""
    folder = (info.context or {})["folder"]
    head, colon, tail = text.rpartition(":") if ".py:" in text else (text, "", "")
    if is_standard(text) or text in THRESHOLDS:
        name, colon, root = text.partition(":")
        return f"{name}:{(folder / Path(root).expanduser()).resolve()}" if root else text
    path = folder / Path(head).expanduser()
    is_file_name = head.endswith((".py", ".npz", ".csv", *CHECKPOINT_SUFFIXES))
    return f"{path.resolve()}{colon}{tail}" if is_file_name or path.exists() else text


def _checked(check: Callable[[str], object]) -> AfterValidator:
    def validate(name: str) -> str:
        check(name)
        return name

    return AfterValidator(validate)


def _from(kind: str, table: Mapping[str, object]) -> AfterValidator:
    return _checked(lambda name: choose(kind, name, table))


Located = Annotated[str, AfterValidator(_located)]
Goal = Annotated[str, _from("goal", GOALS)]
Target = Annotated[Located, _checked(lambda name: make_target(name, (8, 8)))]
Explainer = Annotated[Located, _checked(get_explainer)]
Setting = Annotated[str, _checked(lambda name: name in MAP_ATTACKS or map_treatment(name, None, 1))]
Eps = Annotated[float, Field(gt=0, lt=1), BeforeValidator(lambda v: read_number(v) if isinstance(v, str) else v)]
Recipe = Literal["auto", "paper"]
Some = Field(min_length=1)


class Table(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
        return values


class Model(Table):
    model: Located = "example"
    weights: Located | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    layer: str | None = None
    classes: list[str] | None = None
    size: tuple[PositiveInt, PositiveInt] | None = None
    data: Located = "example"
    test_data: Located | None = None
    train: Recipe | None = None
    """Train it first, once for each seed."""
    train_epochs: PositiveFloat | None = None

    @model_validator(mode="after")
    def _has_test_data(self) -> "Model":
        if not has_splits(self.data) and self.test_data in (None, self.data):
            raise InputError("`data` is for training and searches, so a separate `test_data` is needed.")
        return self


class Audit(Table):
    goals: list[Goal] = list(GOALS)
    targets: Annotated[list[Target], Some] = ["square"]
    explainers: Annotated[list[Explainer], Some] = ["gradcam"]
    strategies: Annotated[list[Annotated[str, _from("strategy", STRATEGIES)]], Some] = ["highest-wrong"]
    recipe: Recipe = "auto"
    eps: Eps = 8 / 255
    steps: PositiveInt | None = None
    images: PositiveInt = 1000
    search_trials: NonNegativeInt = 0
    search_images: PositiveInt = 200
    search_steps: PositiveInt | None = None

    @model_validator(mode="after")
    def _searches_only_paper(self) -> "Audit":
        if self.search_trials and self.recipe != "paper":
            raise InputError('`auto` has nothing to tune. Set recipe = "paper", or search_trials = 0.')
        return self


class Training(Table):
    recipe: Recipe = "auto"
    epochs: PositiveFloat | None = None
    images: PositiveInt | None = None
    attack_steps: PositiveInt | None = None
    lr: PositiveFloat | None = None
    search_trials: NonNegativeInt = 0
    search_epochs: PositiveFloat = 3


class Defense(Training):
    """Keys that are left out come from [training]."""

    defense: Annotated[Located, _checked(get_defense)]
    goals: Annotated[list[Goal], Some] = ["dual-untargeted"]
    targets: Annotated[list[Target], Some] = ["square"]
    explainer: Explainer = "gradcam"
    own_goal_only: bool = False


class Extraction(Table):
    queries: PositiveInt | None = None
    methods: Annotated[list[Annotated[str, _from("method", METHODS)]], Some] = ["joint"]
    explainer: Literal["none"] | Explainer = "gradcam"
    explainer_samples: PositiveInt | None = None
    scores: bool = False
    poison_scores: bool = False
    build_maps: Annotated[str, _from("way to build maps", MAP_BUILDERS)] | None = None
    map_queries: PositiveInt = 10
    serve: list[Setting] = []
    budget_shares: list[Annotated[float, Field(gt=0, lt=1)]] = []
    repeats: PositiveInt = 3
    epochs: PositiveFloat | None = None
    pretrain_epochs: Annotated[list[PositiveFloat], Some] = [3]
    adversary: Literal["disjoint", "subset", "equal"] = "disjoint"
    images: PositiveInt | None = None


class Study(Table):
    name: str
    seeds: Annotated[list[NonNegativeInt], Some] = [0]
    models: Annotated[dict[str, Model], Some] = {"example": Model.model_construct()}
    audit: Audit = Audit()
    training: Training = Training()
    defenses: dict[str, Defense] = {}
    leak: Extraction = Extraction()
    """Defaults for every table under [extraction]."""
    extraction: dict[str, Extraction] = {}


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml") if not path.stem.startswith("_"))


def read_study(source: str, scale: str | None = None, model: dict[str, Any] | None = None) -> Study:
    """`source` is a file or a preset's name. `model` takes the place of the study's models."""
    path = Path(source)
    if source in preset_names():
        values, scale = _parse(PRESETS / f"{source}.toml"), scale or "small"
        values["scales"] = _merged(_parse(PRESETS / "_scales.toml"), values.get("scales", {}))
    elif path.suffix.lower() == ".toml":
        values = _parse(path)
    else:
        raise unknown("study", source, [*preset_names(), "a .toml file"])
    scales = values.pop("scales", {})
    values = {"name": path.stem} | (_merged(values, choose("scale", scale, scales)) if scale else values)
    for section, defaults in (("defenses", "training"), ("extraction", "leak")):
        tables = values.get(section)
        for name, table in tables.items() if isinstance(tables, dict) else ():
            if isinstance(table, dict) and isinstance(shared := values.get(defaults, {}), dict):
                tables[name] = ({"defense": name} if section == "defenses" else {}) | shared | table  # type: ignore[index]
    try:
        if model:
            values["models"] = {"model": Model.model_validate(model, context={"folder": Path.cwd()})}
        return Study.model_validate(values, context={"folder": path.parent})
    except ValidationError as error:
        fault = max(error.errors(), key=lambda each: each["type"] == "value_error")
        where = ".".join(str(part) for part in fault["loc"] if "[" not in str(part)) or "the top level"
        raise InputError(f"In {source}, at {where}: {fault['msg'].removeprefix('Value error, ')}") from error


def _parse(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Tables are merged key by key, except that `models` is replaced whole."""
    both = [key for key in changes if key != "models" and all(isinstance(d.get(key), dict) for d in (base, changes))]
    return base | changes | {key: _merged(base[key], changes[key]) for key in both}
