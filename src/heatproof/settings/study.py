"""The options of `study`, and the tables of a study file, which take their keys from the other commands' settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, create_model, model_validator

from heatproof.errors import InputError
from heatproof.settings.attack import AuditSettings, GoalName, Steps
from heatproof.settings.base import Count, Number, RunSettings, Settings, Several, one_of, option
from heatproof.settings.harden import HardenSettings
from heatproof.settings.leak import MOST_SEEDS, Epochs, LeakSettings
from heatproof.settings.subject import LoadSettings
from heatproof.settings.train import TrainSettings

Options = dict[str, Any]
"""Keywords for one of heatproof's Python calls."""
Names = Annotated[Several[str], Field(min_length=1)]
Trials = Annotated[int, Field(ge=0, le=100_000)]


class StudySettings(Settings):
    scale: str | None = option(None, "For a preset: smoke, small (the default) or full.")
    ray: str | None = option(None, "Run on the Ray cluster at this address, or `local`.")
    workers: Count | None = option(None, "Local jobs at once. By default one per GPU, or per core.", le=1024)
    threads: Count = option(1, "CPU threads per job.", le=1024)
    device: str | None = RunSettings.model_fields["device"]  # type: ignore[assignment]


def _options_of(settings: type[Settings], *left_out: str, prefix: str = "") -> Any:
    """A base class with a command's options, less those that the study sets itself or names otherwise."""
    own = settings.model_fields.keys() - {*left_out, *RunSettings.model_fields, "window"}
    fields: Any = {
        prefix + name: (each.annotation, each) for name, each in settings.model_fields.items() if name in own
    }
    return create_model(settings.__name__, __base__=Settings, **fields)


_Train: Any = _options_of(TrainSettings, "recipe", prefix="train_")
_Audit: Any = _options_of(AuditSettings, "goals", "target", "explainer", "strategy", "sweep", "ray")
_Harden: Any = _options_of(HardenSettings, "defense", "goal", "target")
_Leak: Any = _options_of(LeakSettings, "evaluation", "budgets", "seeds")


class ModelTable(LoadSettings, _Train):
    model: str = "example"
    weights: str | None = None
    data: str = "example"
    test_data: str | None = None
    window: tuple[Number, Number] | None = None
    train: Literal["auto", "paper"] | None = None
    """Train it first, once for each seed."""


class AuditTable(_Audit):
    goals: Several[GoalName] | None = None
    targets: Names | None = None
    explainers: Names = ("gradcam",)
    strategies: Several[Annotated[str, one_of("strategy", "attacks.goals:STRATEGIES")]] = Field(
        ("highest-wrong",), min_length=1
    )
    images: Count = 1000
    search_trials: Trials = 0
    search_images: Count = 200
    search_steps: Steps | None = None

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        AuditSettings.of(self.given(_Audit))
        if self.search_trials and self.recipe != "paper":
            raise InputError('`auto` has nothing to tune. Set recipe = "paper", or search_trials = 0.')
        return self


class TrainingTable(_Harden):
    images: Count | None = None
    search_trials: Trials = 0
    search_epochs: Epochs = 3


class DefenseTable(TrainingTable):
    defense: str
    goals: Several[GoalName] = Field(("dual-untargeted",), min_length=1)
    targets: Names = ("square",)
    own_goal_only: bool = False


class ExtractionTable(_Leak):
    images: Count | None = None
    budget_shares: Several[Annotated[float, Field(gt=0, lt=1)]] = Field((), max_length=100)
    repeats: Count = Field(3, le=MOST_SEEDS)


class Study(Settings):
    name: str
    seeds: Several[NonNegativeInt] = Field((0,), min_length=1, max_length=MOST_SEEDS)
    models: dict[str, ModelTable] = Field(default_factory=lambda: {"example": ModelTable()}, min_length=1)
    audit: AuditTable = Field(default_factory=AuditTable)
    training: TrainingTable = Field(default_factory=TrainingTable)
    """Defaults for every table under [defenses]."""
    defenses: dict[str, DefenseTable] = {}
    leak: ExtractionTable = Field(default_factory=ExtractionTable)
    """Defaults for every table under [extraction]."""
    extraction: dict[str, ExtractionTable] = {}
