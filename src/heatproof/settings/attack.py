"""The options of `attack`, `audit` and `explain`."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from heatproof.errors import InputError, read_number
from heatproof.settings.base import (
    Count,
    InputSettings,
    Number,
    Positive,
    RunSettings,
    Settings,
    Several,
    one_of,
    option,
)

MOST_STEPS = 100_000

GoalName = Annotated[str, one_of("goal", "attacks.goals:GOALS")]
Steps = Annotated[Count, Field(le=MOST_STEPS)]


def check_eps(eps: float, norm: str = "linf") -> float:
    if eps < 0 or (eps >= 1 and norm == "linf"):
        mend = f" Did you mean {eps:g}/255?" if 1 <= eps < 256 else ""
        raise InputError(f"eps is {eps:g}, but it is measured on pixels in [0, 1].{mend}")
    return eps


Eps = Annotated[Positive, AfterValidator(check_eps)]
"""The largest change to a pixel."""


class SamplingSettings(Settings):
    """The options that some explainers have."""

    samples: Count = 1
    cells: Count = 1
    sigma: Annotated[Number, Field(ge=0)] = 0
    seed: int = 0


class MapSettings(RunSettings):
    explainer: Any = option(
        "gradcam", "One from `heatproof names`, or file.py:name for a function or another library's object."
    )


class TargetSettings(MapSettings):
    target: Any = option(
        None,
        "The map to draw: square, left-half, right-half or an image file. "
        "By default square, or left-half where the map is too coarse for it.",
    )
    tau: Positive | None = option(None, "The MSE under which a map shows the target.")


class ExplainSettings(MapSettings, InputSettings):
    target_class: str | None = option(None, "Explain this class, not the prediction.")
    tuned: bool = option(True, "Run a large job on a faster copy of the model.")


class CalibrateSettings(TargetSettings, InputSettings):
    limit: Count | None = option(120, "How many maps to export.")


class AttackSettings(TargetSettings, InputSettings):
    recipe: Any = option("auto", "auto, paper for the published attack, or file.py:name.")
    eps: Number | None = option(
        None, "How far a pixel in [0, 1] may change: 8/255 by default. For l2, the image's side over 64."
    )
    norm: Annotated[str, one_of("norm", "attacks.balls:NORMS")] = option(
        "linf", "linf, or l2 to make --eps a Euclidean distance."
    )
    steps: Steps | None = option(None, "Steps in a round: 48 for auto, 500 for paper.")
    queries: Count | None = option(
        None,
        "The most for each image and goal, where an attack has only answers to go by: 1,000 by default.",
        ge=20,
        le=10**6,
    )
    strategy: Annotated[str, one_of("strategy", "attacks.goals:STRATEGIES")] = option(
        "highest-wrong", "The wrong class to aim at: highest-wrong, random or trivial."
    )
    target_class: int | str | None = option(None, "Aim changed predictions at this class.")
    objective: Annotated[str, one_of("objective", "attacks.goals:OBJECTIVES")] = option(
        "mse", "What untargeted goals move: mse, top-k or mass-centre."
    )
    step_size: Positive | None = option(None, "η, for the paper recipe.")
    gamma: Number | None = option(None, "γ, for the paper recipe.", ge=0, le=1)
    batch_size: Count | None = option(None, "By default, chosen to fit memory.")
    tuned: bool = option(True, "Search on a faster copy of the model.")

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        for eps in (self.eps or 0, *getattr(self, "sweep", ())):
            check_eps(eps, self.norm)
        if self.recipe == "auto" and (self.step_size or self.gamma is not None):
            raise InputError("step_size and gamma belong to the `paper` recipe; `auto` has nothing to tune.")
        return self


def _seconds(value: Any) -> Any:
    unit = {"s": 1, "m": 60, "h": 3600}.get(value[-1:]) if isinstance(value, str) else None
    return read_number(value[:-1]) * unit if unit else value


class AuditSettings(AttackSettings):
    explainer: Any = option(
        "gradcam",
        "One from `heatproof names`, or file.py:name for a function or an object. Several, as a,b, are compared.",
    )
    goals: Several[GoalName] | None = option(
        None, "Some of `heatproof names`, as a,b. By default, all eight.", min_length=1
    )
    label: Several[int | str] | int | None = option(  # type: ignore[assignment]
        None, "For a multi-label model: the labels to audit, as a,b. By default all, if there are at most 20."
    )
    sweep: Several[Positive] = option((), "Further values of ε for a curve, as 1/255,2/255,4/255.", max_length=100)
    until_decided: bool = option(False, "Stop once the verdict, or every --fail-if gate, is decided.")
    time: Annotated[Positive, BeforeValidator(_seconds)] | None = option(
        None, "Stop after about this long, as 90s, 5m or 2h, but not before eight images are done."
    )
    radius: bool = option(False, "Find for each image the smallest ε that breaks each answer.")
    ray: str | None = option(None, "Spread the images over the Ray cluster at this address, or `local`.")
