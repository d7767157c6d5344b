"""--fail-if conditions."""

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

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
        conditions.append(Condition(text, path, comparison, float(bound) / (100 if percent else 1)))
    return conditions
