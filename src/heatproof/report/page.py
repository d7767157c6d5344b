"""Records to one self-contained HTML page."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from heatproof.attacks.goals import GOALS
from heatproof.errors import InputError
from heatproof.report import charts, pictures, study, tables
from heatproof.results.record import Record


def render(record: Record) -> str:
    results = record.to_dict()
    return _template(results["kind"]).render(r=results, pictures=record.pictures)


def render_comparison(records: dict[str, Record]) -> str:
    runs = {name: record.to_dict() for name, record in records.items()}
    kinds = {"audit" if results["kind"] == "harden" else results["kind"] for results in runs.values()}
    if kinds not in ({"audit"}, {"leak"}):
        raise InputError("Compare either audits and hardening runs, or leak runs, with each other.")
    settings = [results["settings"] for results in runs.values()]
    differing = [key for key in settings[0] if any(other.get(key) != settings[0][key] for other in settings)]
    return _template("comparison").render(runs=runs, kind=kinds.pop(), differing=differing)


def _template(name: str) -> Any:
    environment = Environment(
        loader=PackageLoader("heatproof.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"charts": charts, "png": pictures, "tables": tables, "study": study, "GOALS": GOALS}
    return environment.get_template(f"{name}.html")
