"""--fail-if conditions. A gate opens only when the run rules its condition out."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from heatproof.errors import InputError, unknown
from heatproof.results.record import Verdict
from heatproof.results.validity import COMPARISONS, Estimate

ANSWERS = ("stable", "undisguised", "tied")
VERDICT_GATES = ("verdict!=resisted", *(f"{name}!=true" for name in ANSWERS))


class Gated(Protocol):
    @property
    def verdict(self) -> Verdict: ...

    def estimate(self, path: str) -> Estimate: ...


@dataclass(frozen=True)
class Condition:
    text: str
    path: str
    comparison: str = "!="
    bound: float = 0

    def is_decided(self, results: Gated) -> bool:
        """Whether more images could no longer open or close it."""
        if self.path == "verdict":
            return results.verdict.level != "inconclusive"
        if self.path in ANSWERS:
            return results.verdict.answers[self.path].holds is not None
        return results.estimate(self.path).shows(self.comparison, self.bound) is not None

    def closes(self, results: Gated) -> str | None:
        """Why the gate stays closed, if it does."""
        verdict = results.verdict
        if self.path == "verdict":
            return None if verdict.level == "resisted" else f"the verdict is {verdict.level}. {verdict.next}"
        if self.path in ANSWERS:
            return None if verdict.answers[self.path].holds else verdict.answers[self.path].sentence
        estimate = results.estimate(self.path)
        if estimate.shows(self.comparison, self.bound) is False:
            return None
        if estimate.value is not None and COMPARISONS[self.comparison](estimate.value, self.bound):
            return f"{self.path} is {estimate.value:.4g}."
        reasons = " ".join(estimate.what_would_decide(self.comparison, self.bound))
        return f"this run cannot show that {self.path} is on the safe side. {reasons}"


def closing_reasons(conditions: Iterable[Condition], results: Gated) -> list[str]:
    """With several labels or explainers, a gate must open for each."""
    parts = {f", for {name}": each for name, each in getattr(results, "compared", {}).items()} or {"": results}
    closed = ((condition, where, condition.closes(part)) for condition in conditions for where, part in parts.items())
    return [f"{condition.text}{where}: {reason}" for condition, where, reason in closed if reason]


def parse_conditions(texts: Iterable[str], ranges: Mapping[str, tuple[float, float]]) -> list[Condition]:
    """`ranges` has the path and the range of each figure that the run will have. A bare name is the first that fits."""
    return [_parse(text, ranges) for text in texts]


def _parse(text: str, ranges: Mapping[str, tuple[float, float]]) -> Condition:
    bare, is_audit = "".join(text.split()), "worst_case.moved_rate" in ranges
    if is_audit and bare.lower() in VERDICT_GATES:
        return Condition(text, bare.lower().partition("!=")[0])
    parts = re.fullmatch(r"([\w.+-]+)(>=|<=|>|<)(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)(%?)", bare)
    if not parts:
        forms = f'"{VERDICT_GATES[0]}" or "fooling_rate>0.05"' if is_audit else '"gain>0.02"'
        raise InputError(f"Cannot read --fail-if {text!r}. Write it like {forms}, in quotes.")
    name, comparison, number, percent = parts.groups()
    path = next((path for path in ranges if f".{path}".endswith(f".{name}")), None)
    if path is None:
        raise unknown("figure", name, dict.fromkeys([path.rpartition(".")[2] for path in ranges] + list(ranges)))
    bound, (low, high) = float(number) / (100 if percent else 1), ranges[path]
    if not any(COMPARISONS[comparison](end, bound) for end in (low, high)):
        hint = f" Did you mean {number}%?" if not percent and low <= bound / 100 <= high else ""
        raise InputError(f"--fail-if {text!r} could never hold: the figure runs from {low:g} to {high:.3g}.{hint}")
    return Condition(text, path, comparison, bound)
