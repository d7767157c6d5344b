"""The tables that both the terminal and the page show."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from heatproof.metrics.figures import FIGURES
from heatproof.results.audit import AuditResults, lacking_goals
from heatproof.results.leak import LeakResults
from heatproof.results.record import Figures

LABELS = {name: figure.label for name, figure in FIGURES.items()} | {
    "constant_map_fidelity": "Fid of one constant map",
    "shuffled_agreement": "With shuffled maps",
    "no_map_agreement": "Without maps",
    "held_out": "On held-out queries",
    "closeness": "PCC with the raw map",
}
PERCENTAGES = {name for name, figure in FIGURES.items() if figure.flag} | {"top_k_overlap", "shared_share"}
PERCENTAGES |= {"gain", "gain_low", "gain_high", "agreement", "shuffled_agreement", "no_map_agreement", "held_out"}
NOT_ATTACKED = "unknown"
MAIN_FIGURES = ["success_rate", "robust_accuracy", "fooling_rate", "forgeability", "vulnerability", "deviation"]


@dataclass(frozen=True)
class Cell:
    text: str
    interval: str = ""


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[tuple[str, list[Cell]]]


def label(figure: str) -> str:
    return LABELS.get(figure, figure.replace("_", " ").capitalize())


def number(figure: str, value: Any) -> str:
    if value is None:
        return "–"
    return f"{value:.1%}" if figure in PERCENTAGES else f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def cell(figures: Figures, figure: str, worst_of: Iterable[str] | None = None) -> Cell:
    """A worst case over too few goals is shown as the bound that it is, so that 0% is not taken for safe."""
    text, interval = number(figure, figures[figure]), figures.intervals.get(figure) or ()
    known = FIGURES.get(figure)
    if worst_of is not None and known and lacking_goals(known.threats, worst_of):
        sign, (best, worst) = ("≥", known.limits()) if known.worst == "max" else ("≤", known.limits()[::-1])
        if figures[figure] == best:
            return Cell(NOT_ATTACKED)
        text = text if figures[figure] in (None, worst) else f"{sign} {text}"
    return Cell(text, " to ".join(number(figure, end) for end in interval))


def figure_table(
    first: str, rows: dict[str, Figures], figures: list[str], worst_of: Mapping[str, Iterable[str]] | None = None
) -> Table:
    """Columns with nothing in them are left out. `worst_of` has the goals of the rows that are worst cases."""
    shown = [figure for figure in figures if any(row[figure] is not None for row in rows.values())]
    cells = [(name, [cell(row, f, (worst_of or {}).get(name)) for f in shown]) for name, row in rows.items()]
    return Table([first, *map(label, shown)], cells)


def goal_table(results: AuditResults, main: bool = True) -> Table:
    """The main figures, or all the others."""
    rows = results.goals | {"worst case": results.worst_case, "random noise": results.controls.noise}
    others = [name for name, figure in FIGURES.items() if figure.worst and name not in MAIN_FIGURES]
    return figure_table("Goal", rows, MAIN_FIGURES if main else [*others, "blank_maps"], {"worst case": results.goals})


def comparison_table(results: AuditResults) -> Table:
    figures = ["unstable_rate", "disguised_rate", "robust_accuracy"]
    rows = []
    for name, each in results.compared.items():
        worst = [cell(each.worst_case, figure, each.goals) for figure in figures]
        rows.append((name, [Cell(each.verdict.level), cell(each.clean, "untied_rate"), *worst]))
    return Table(["", "Verdict", *map(label, ["untied_rate", *figures])], rows)


def class_table(results: AuditResults, most: int = 20) -> Table:
    figures = ["images", "unreliable_rate", "disguised_rate", "robust_accuracy"]
    rows = dict(islice(results.by_class.items(), most))
    return figure_table("Class", rows, figures, dict.fromkeys(rows, results.goals))


def side_by_side(audits: dict[str, Any], attacked: bool = True) -> Table:
    """Audits in columns, with their `clean`, `worst_case` and `controls` in rows."""
    worst = ["robust_accuracy", "fooling_rate", "moved_rate", "disguised_rate", "vulnerability", "deviation"]
    figures = {
        "clean": [name for name, figure in FIGURES.items() if not figure.worst],
        "worst_case": worst * attacked,
        "controls": ["spread", "constant_map_fidelity", "blank_maps"],
    }
    rows = [
        (label(figure), [cell(getattr(audit, part), figure, audit.goals) for audit in audits.values()])
        for part, names in figures.items()
        for figure in names
        if any(getattr(audit, part)[figure] is not None for audit in audits.values())
    ]
    return Table(["", *audits], rows)


def method_table(results: LeakResults) -> Table:
    figures = ["agreement", "shuffled_agreement", "no_map_agreement", "queries", "seeds"]
    return figure_table("Method", dict(results.methods), figures)


def curve_table(results: LeakResults) -> Table:
    """For the method that the leak was measured with."""
    rows = {f"{point['queries']:,}": point for point in results.methods[str(results.leak.method)].curve}
    return figure_table("Queries", rows, ["agreement", "shuffled_agreement", "no_map_agreement", "gain", "seeds"])


def copy_table(results: LeakResults) -> Table:
    figures = ["held_out", "agreement", "shuffled_agreement", "no_map_agreement", "seeds"]
    return figure_table("Copy", results.copies, figures)


def price_table(results: LeakResults) -> Table:
    budgets = [point["queries"] for point in next(iter(results.methods.values())).curve]

    def queries(count: int | None) -> Cell:
        return Cell(f"over {budgets[-1]:,}" if count is None else f"{count:,}" + " or fewer" * (count == budgets[0]))

    def limit(count: int) -> Cell:
        return Cell(f"{count:,}" if count else f"none shown, down to {budgets[0]:,}")

    header = ["Queries with maps", "Rate limit with maps", "Queries without maps", "Rate limit without maps"]
    shown = slice(0 if results.leak.method else 2, None)
    cells = {
        f"{p.agreement:.0%}": [
            queries(p.with_maps),
            limit(p.rate_limit),
            queries(p.without_maps),
            limit(p.rate_limit_without_maps),
        ]
        for p in results.prices
    }
    return Table(["Agreement", *header[shown]], [(level, row[shown]) for level, row in cells.items()])


def serving_table(results: LeakResults) -> Table:
    rows = {
        row.setting: row.model_copy(update={"intervals": row.intervals | {"gain": row.interval}})
        for row in results.serving
    }
    return figure_table("Served", dict(rows), ["gain", "agreement", "closeness", "faithfulness"])
