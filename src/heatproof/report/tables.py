"""The tables that both the terminal and the page show."""

from dataclasses import dataclass
from typing import Any

Results = dict[str, Any]

LABELS = {
    "accuracy": "Clean accuracy",
    "robust_accuracy": "Robust accuracy",
    "success_rate": "Goal reached",
    "fooling_rate": "Fooling rate",
    "moved_rate": "Maps moved",
    "unreliable_rate": "Unreliable maps",
    "forgeability": "For",
    "vulnerability": "Vul",
    "fidelity": "Fid",
    "deviation": "Dev",
    "top_k_overlap": "Top-10% overlap",
    "runner_up_pcc": "PCC with runner-up's map",
    "faithfulness": "Deletion faithfulness",
    "constant_map_fidelity": "Fid of one constant map",
    "shuffled_agreement": "With shuffled maps",
    "no_map_agreement": "Without maps",
    "closeness": "PCC with the raw map",
}
_PERCENTAGES = ("accuracy", "rate", "agreement", "overlap", "gain", "gain_low", "gain_high")


@dataclass(frozen=True)
class Cell:
    text: str
    interval: str = ""


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[tuple[str, list[Cell]]]


def label(figure: str) -> str:
    base, _, suffix = figure.rpartition("_")
    if figure not in LABELS and suffix in ("pcc", "ssim"):
        return f"{label(base)} {suffix.upper()}"
    return LABELS.get(figure, figure.replace("_", " ").capitalize())


def number(figure: str, value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, int) and not figure.endswith(_PERCENTAGES):
        return f"{value:,}"
    return f"{value:.1%}" if figure.endswith(_PERCENTAGES) else f"{value:.3f}"


def cell(figures: Results, figure: str) -> Cell:
    interval = figures.get("intervals", {}).get(figure)
    return Cell(number(figure, figures.get(figure)), " to ".join(number(figure, end) for end in interval or ()))


def figure_table(first: str, rows: dict[str, Results], figures: list[str]) -> Table:
    """Columns with nothing in them are left out."""
    shown = [figure for figure in figures if any(row.get(figure) is not None for row in rows.values())]
    return Table([first, *map(label, shown)], [(name, [cell(row, f) for f in shown]) for name, row in rows.items()])


def goal_table(results: Results, figures: list[str] | None = None) -> Table:
    rows = results["goals"] | {"worst case": results["worst_case"], "random noise": results["controls"]["noise"]}
    main = ["success_rate", "robust_accuracy", "fooling_rate", "forgeability", "vulnerability", "deviation"]
    return figure_table("Goal", rows, figures or main)


def side_by_side(audits: dict[str, Results], attacked: bool = True) -> Table:
    """Audits in columns, with their worst cases and controls in rows."""
    figures = {
        "clean": ["accuracy", "fidelity", "faithfulness", "runner_up_pcc"],
        "worst_case": ["robust_accuracy", "fooling_rate", "moved_rate", "vulnerability", "deviation"] * attacked,
        "controls": ["spread", "constant_map_fidelity", "blank_maps"],
    }
    rows = [
        (label(figure), [cell(audit[part], figure) for audit in audits.values()])
        for part, names in figures.items()
        for figure in names
        if any(audit[part].get(figure) is not None for audit in audits.values())
    ]
    return Table(["", *audits], rows)


def before_and_after(results: Results) -> Table:
    return side_by_side({"Before": results["before"], "After": results})


def method_table(results: Results) -> Table:
    figures = ["agreement", "shuffled_agreement", "no_map_agreement", "queries", "seeds"]
    return figure_table("Method", results["methods"], figures)


def serving_table(results: Results) -> Table:
    rows = {row["setting"]: row | {"intervals": {"gain": row["interval"]}} for row in results["serving"]}
    return figure_table("Served", rows, ["gain", "agreement", "closeness", "faithfulness"])
