"""--fail-if conditions."""

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from heatproof.attacks.goals import GOALS
from heatproof.auditing.checks import VOIDING
from heatproof.errors import InputError, unknown

COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


@dataclass(frozen=True)
class Condition:
    text: str
    path: str
    comparison: str
    bound: float

    def holds(self, results: dict[str, Any]) -> str | None:
        """Why the gate closes, if it does. A figure that could not be measured closes it too."""
        value: Any = reduce(operator.getitem, self.path.split("."), results)
        if value is None:
            return f"{self.text}: {self.path} is undefined in this run, so the gate cannot pass."
        return f"{self.text}: {self.path} is {value:.4g}." if COMPARISONS[self.comparison](value, self.bound) else None


def closing_reasons(conditions: list[Condition], results: dict[str, Any]) -> list[str]:
    """The conditions that hold, and whatever keeps the run from showing that they do not."""
    reasons = [reason for condition in conditions if (reason := condition.holds(results))]
    if not conditions:
        return reasons
    paths = [condition.path for condition in conditions]
    doubts = [f"the {c['name']} check failed" for c in results["checks"] if c["name"] in VOIDING and not c["passed"]]
    if results["settings"].get("transfer") and any(not path.endswith("accuracy") for path in paths):
        doubts.append("the maps were reached only by transfer")
    if "worst_case.robust_accuracy" in paths and all(GOALS[goal].prediction != "change" for goal in results["goals"]):
        doubts.append("no goal attacked the prediction")
    return reasons + [f"cannot pass, because {doubt}." for doubt in doubts]


def parse_conditions(texts: Iterable[str], paths: list[str]) -> list[Condition]:
    """`paths` are the figures that the run will have. A bare name means the first path that ends in it."""
    conditions = []
    for text in texts:
        parts = re.fullmatch(r"\s*([\w.+-]+)\s*(>=|<=|>|<)\s*(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*(%?)\s*", text)
        if not parts:
            raise InputError(f'Cannot read --fail-if {text!r}. Write it like "fooling_rate>0.05", in quotes.')
        name, comparison, bound, percent = parts.groups()
        path = next((path for path in paths if f".{path}".endswith(f".{name}")), None)
        if path is None:
            raise unknown("figure", name, dict.fromkeys([path.rpartition(".")[2] for path in paths] + paths))
        if path.endswith(("rate", "accuracy", "agreement", "gain")) and not percent and float(bound) > 2:
            raise InputError(f"In --fail-if {text!r}, the figure is a fraction. Did you mean {bound}%?")
        conditions.append(Condition(text, path, comparison, float(bound) / (100 if percent else 1)))
    return conditions
