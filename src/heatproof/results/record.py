"""What a run leaves behind, in memory."""

import html
import json
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Generic, Self, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict

from heatproof import FORMAT
from heatproof.metrics.intervals import Interval


class Part(BaseModel):
    """A part of results.json. It keeps the keys that it does not declare, so that a stored run opens whole."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    @classmethod
    def of(cls, **values: Any) -> Self:
        return cls.model_validate(values)


class Figures(Part):
    """Figures by name, each None where it is undefined, with their 95% intervals."""

    intervals: dict[str, Interval | None] = {}

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name, None)


class Answer(Part):
    holds: bool | None
    """None where the run cannot tell."""
    share: float | None
    """Of the images on which it does not hold."""
    interval: Interval | None
    sentence: str


class Verdict(Part):
    headline: str
    level: str = "neutral"
    answers: dict[str, Answer] = {}
    tried: str = ""
    happened: str = ""
    next: str = ""


class Check(Part):
    name: str
    passed: bool
    message: str
    bears_on: list[str] | None = None
    """The threats whose figures mean nothing if it fails. None is every figure of the run."""


def check(name: str, passed: Any, if_passed: str, if_failed: str, bears_on: list[str] | None = None) -> Check:
    return Check(name=name, passed=bool(passed), message=if_passed if passed else if_failed, bears_on=bears_on)


class Results(Part):
    """The contents of results.json. Each kind of run has a subclass."""

    format: int = FORMAT
    kind: str
    settings: Part = Part()
    verdict: Verdict = Verdict(headline="")
    checks: list[Check] = []
    run: Part = Part()
    """Timings and facts about the machine. All else is equal between equal runs."""

    @property
    def failed_checks(self) -> list[Check]:
        return [each for each in self.checks if not each.passed]


R = TypeVar("R", bound=Results, covariant=True)


@dataclass(frozen=True)
class Record(Generic[R]):
    results: R
    samples: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The contents of samples.csv."""
    pictures: dict[str, np.ndarray] = field(default_factory=dict)
    """The few images and maps that the report shows."""

    def to_dict(self) -> dict[str, Any]:
        """As results.json has it, with None for what is not finite."""
        values = {"format": self.results.format} | self.results.model_dump(exclude_unset=True, serialize_as_any=True)
        return json.loads(json.dumps(values, default=lambda array: array.tolist()), parse_constant=lambda _: None)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1) + "\n"

    def _repr_html_(self) -> str:
        """In a notebook. The frame keeps the page's styles to itself."""
        page = html.escape(import_module("heatproof.report.page").render(self))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 44rem; border: 0"></iframe>'

    def __repr__(self) -> str:
        return f"<{self.results.kind}: {self.results.verdict.headline or 'see to_dict()'}>"
