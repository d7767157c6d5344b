"""Records to one self-contained HTML page."""

from itertools import pairwise
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from heatproof.attacks.goals import GOALS
from heatproof.errors import InputError
from heatproof.report import charts, hardening, pictures, study, tables
from heatproof.report.legend import legend
from heatproof.results.record import Record


def render(record: Record) -> str:
    return _template(record.results.kind).render(r=record.results, pictures=record.pictures)


def render_comparison(records: dict[str, Record]) -> str:
    runs = {name: record.results for name, record in records.items()}
    kinds = {"audit" if results.kind == "harden" else results.kind for results in runs.values()}
    if kinds not in ({"audit"}, {"leak"}):
        raise InputError("Compare either audits and hardening runs, or leak runs, with each other.")
    settings = {name: record.to_dict()["settings"] for name, record in records.items()}
    differing = {key for a, b in pairwise(settings.values()) for key in a | b if a.get(key) != b.get(key)}
    settings = {name: {key: each.get(key) for key in sorted(differing)} for name, each in settings.items()}
    return _template("comparison").render(runs=runs, kind=kinds.pop(), settings=settings)


def _template(name: str) -> Any:
    environment = Environment(
        loader=PackageLoader("heatproof.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"charts": charts, "png": pictures, "tables": tables, "study": study, "GOALS": GOALS}
    environment.globals |= {"stages": hardening, "legend": legend}
    return environment.get_template(f"{name}.html")
