"""A study's rows as tables: mean and deviation over seeds, with the published figure."""

import re
from typing import Any

import pandas as pd

from heatproof.report.tables import Cell, Table, label, number
from heatproof.results.study import ANSWERS, StudyResults

_SUBJECT = ["defense", "trained_goal", "trained_target"]
PLACES = {
    "audit": ["model", "goal", *_SUBJECT, "explainer", "target", "strategy"],
    "leak": ["model", *_SUBJECT, "extraction", "method", "served", "queries", "pretrain_epochs"],
}
_MAP_FIGURES = ["forgeability", "vulnerability", "fidelity", "deviation"]
_QUESTIONS = ["stable", "undisguised", "tied"]
TABLES = {
    "answers": ("audit", _QUESTIONS),
    "audits": ("audit", ["accuracy", "robust_accuracy", "fooling_rate", *_MAP_FIGURES, "spread"]),
    "audits-by-pcc-and-ssim": (
        "audit",
        [f"{name}_{distance}" for name in _MAP_FIGURES for distance in ("pcc", "ssim")],
    ),
    "extraction": (
        "leak",
        ["agreement", "shuffled_agreement", "no_map_agreement", "gain", "gain_low", "gain_high", "closeness"],
    ),
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$", "–": "--"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"} | {mark: "\\" + mark for mark in "&%$#_{}"}


def summary(results: StudyResults, name: str) -> pd.DataFrame:
    """A row for each place in the study, named by what varies: means, deviations and published values."""
    kind, figures = TABLES[name]
    rows = [row.model_dump() for row in results.rows if row.kind == kind]
    rows = [row for row in rows if name != "answers" or row.get("tied")]
    if not rows:
        return pd.DataFrame()
    places = [[row.get(key) for key in PLACES[kind]] for row in rows]
    varying = [len({place[at] for place in places}) > 1 for at in range(len(PLACES[kind]))]
    titles = [
        " · ".join(_shown(key, value) for key, value, varies in zip(PLACES[kind], place, varying) if varies and value)
        for place in places
    ]
    values = pd.DataFrame([row | {f"{f}_published": v for f, v in row["published"].items()} for row in rows])
    groups = values.groupby(pd.Series([title or "all" for title in titles], name="setting"), sort=False)
    columns = {"seeds": groups["seed"].nunique()}
    for figure in (figure for figure in figures if figure in values and values[figure].notna().any()):
        if figure in _QUESTIONS:
            columns[figure] = groups[figure].agg(lambda seeds: min(seeds, key=list(ANSWERS.values()).index))
            continue
        columns |= {figure: groups[figure].mean(), f"{figure}_deviation_over_seeds": groups[figure].std()}
        if f"{figure}_published" in values:
            columns[f"{figure}_published"] = groups[f"{figure}_published"].first()
    if "failed_checks" in values:
        columns["failed_checks"] = groups["failed_checks"].first()
    return pd.DataFrame(columns).reset_index()


def summary_table(results: StudyResults, name: str) -> Table:
    frame = summary(results, name)
    figures = [figure for figure in TABLES[name][1] if figure in frame]

    def cell(row: Any, figure: str) -> Cell:
        if figure in _QUESTIONS:
            return Cell(row[figure])
        mean, deviation, published = (
            number(figure, value) if pd.notna(value := row.get(figure + suffix)) else ""
            for suffix in ("", "_deviation_over_seeds", "_published")
        )
        return Cell(f"{mean} ± {deviation}" if deviation else mean or "–", published and f"paper {published}")

    rows = [
        (row["setting"] + " *" * pd.notna(row.get("failed_checks")), [cell(row, figure) for figure in figures])
        for row in frame.to_dict("records")
    ]
    return Table(["", *map(label, figures)], rows)


def _shown(key: str, value: Any) -> str:
    forms = {
        "trained_goal": "trained on {}",
        "trained_target": "for {}",
        "queries": "{} queries",
        "pretrain_epochs": "{} epochs",
    }
    return forms.get(key, "{}").format(value)


def latex(table: Table) -> str:
    def line(texts: list[str]) -> str:
        escaped = " & ".join(text.translate(str.maketrans(_LATEX)) for text in texts).replace(" · ", ", ")
        # The last row's \\ would take a leading [ or * as its own.
        return re.sub(r"^(?=\s*[\[*])", "{}", escaped) + r" \\"

    body = [
        line([name, *(f"{c.text} ({c.interval})" if c.interval else c.text for c in cells)])
        for name, cells in table.rows
    ]
    opening = rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
    return "\n".join([opening, line(table.header), r"\hline", *body, r"\end{tabular}", ""])
