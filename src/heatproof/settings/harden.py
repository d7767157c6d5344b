"""The options of `harden`, and of the audits that the command adds."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from heatproof.settings.attack import Eps, GoalName, MapSettings, Steps
from heatproof.settings.base import Count, Number, Positive, Settings, Several, option
from heatproof.settings.train import FitSettings

USUAL_EPS, USUAL_ACCURACY_DROP = 8 / 255, 0.05


def _pairs(value: Any) -> Any:
    return dict(part.strip().partition("=")[::2] for part in value.split(",")) if isinstance(value, str) else value


class HardenSettings(FitSettings, MapSettings):
    defense: Any = option("anchor", "One from `heatproof names`, or file.py:name.")
    eps: Eps | None = option(
        None, "How far a pixel in [0, 1] may change. By default anchor finds it; others use 8/255."
    )
    max_accuracy_drop: Number | None = option(
        None, "The accuracy that anchor may spend on a larger ε: 0.05 by default.", ge=0, lt=1
    )
    unlabelled: Any = option(None, "Further images to train on, which need not show the model's classes.")
    goal: GoalName | None = option(None, "What the x- defenses and rar train against: dual-untargeted by default.")
    target: Any = option(None, "The map to draw: square, left-half, right-half or an image file.")
    attack_steps: Steps | None = option(None, "Steps of the attack in training.")
    step_size: Positive | None = option(None, "η of the attack in training.")
    gamma: Number | None = option(None, "γ of the attack in training, for a defense that takes a goal.", ge=0, le=1)
    lambdas: Annotated[dict[str, Annotated[Number, Field(ge=0)]], BeforeValidator(_pairs)] | None = option(
        None, "Loss weights, as fidelity=8,stability=4."
    )


class ComparisonSettings(Settings):
    test_data: Any = option(None, "For the budget and the audits. By default, some of --data is set aside.")
    audit_images: Count = option(200, "How many images the audits use.")
    audit_goals: Several[GoalName] | None = option(None, "The audits' goals. By default, all.", "goals", min_length=1)
    audit_steps: Steps | None = option(None, "The audits' steps in a round.", "steps")
    tau: Positive | None = option(None, "The MSE under which a map shows the target.")
