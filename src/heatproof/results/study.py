"""The results of a study, and of the searches inside it."""

from typing import Any

from heatproof.results.audit import Curve
from heatproof.results.record import Figures, Part, Results

ANSWERS = {False: "no", None: "undecided", True: "yes"}
"""How a row gives an audit's three answers, the worst first."""


class SearchResults(Results):
    kind: str = "search"
    chosen: dict[str, Any]
    """Keywords for the audit or the hardening that follows."""


class Row(Figures):
    """The figures of one goal or one extraction method, beside the labels of its job."""

    kind: str
    seed: int
    job: str
    published: dict[str, float]


class Detail(Part):
    """What the report shows of a job besides its rows."""

    kind: str
    seed: int
    job: str
    convergence: dict[str, Curve] = {}
    pca: dict[str, list[list[float]]] = {}
    chosen: Part | None = None


class Failure(Part):
    job: str
    error: str


class StudyResults(Results):
    rows: list[Row]
    details: list[Detail]
    failures: list[Failure]
