"""What an attacker may want: a prediction term times an explanation term."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from heatproof.metrics.figures import Threat
from heatproof.metrics.maps import mass_centre, mse, top_pixels


@dataclass(frozen=True)
class Goal:
    name: str
    prediction: Literal["ignore", "keep", "change"]
    explanation: Literal["ignore", "keep", "disrupt", "match"]
    paper_step: float
    """Table 10's η. It has no row for `eo`, which borrows `pp`'s."""
    paper_gamma: float
    description: str

    @property
    def threats(self) -> set[Threat]:
        """Those that it attacks. A goal that changes the prediction runs `po` wherever its own search fails."""
        of_map: dict[str, set[Threat]] = {"keep": {"disguise"}, "match": {"redraw"}, "disrupt": {"move"}}
        return of_map.get(self.explanation, set()) | ({"flip"} if self.prediction == "change" else set())


GOALS = {
    goal.name: goal
    for goal in (
        Goal("po", "change", "ignore", 2 / 255, 0.0, "change the prediction"),
        Goal("ep", "change", "keep", 0.0011, 0.9918, "change the prediction and keep the map"),
        Goal("pp-targeted", "keep", "match", 0.0018, 0.9912, "draw the target and keep the prediction"),
        Goal("pp-untargeted", "keep", "disrupt", 0.0019, 0.9668, "move the map and keep the prediction"),
        Goal("dual-targeted", "change", "match", 0.0010, 0.9892, "draw the target and change the prediction"),
        Goal("dual-untargeted", "change", "disrupt", 0.0015, 0.9852, "move the map and change the prediction"),
        Goal("eo-targeted", "ignore", "match", 0.0018, 1.0, "draw the target, whatever the prediction"),
        Goal("eo-untargeted", "ignore", "disrupt", 0.0019, 1.0, "move the map, whatever the prediction"),
    )
}

STRATEGIES = {
    "highest-wrong": "aim at the likeliest wrong class",
    "random": "aim at a random wrong class",
    "trivial": "push away from the true class",
}


def _mass_outside_top(maps: Tensor, clean: Tensor) -> Tensor:
    return 1 - (maps * top_pixels(clean)).sum((1, 2)) / maps.abs().sum((1, 2)).clamp_min(1e-9)


def _centre_distance(maps: Tensor, clean: Tensor) -> Tensor:
    return (mass_centre(maps) - mass_centre(clean)).square().sum(1)


OBJECTIVES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": mse,
    "top-k": _mass_outside_top,
    "mass-centre": _centre_distance,
}
"""How far a map has moved, for the untargeted goals. The last two are Ghorbani et al.'s."""
