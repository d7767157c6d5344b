"""What a reader sees: file names, classes, Markdown and notebooks."""

from pathlib import Path

import pytest
import torch

import heatproof as hp
from heatproof.data.pixels import save_png
from heatproof.report.tables import Cell, cell, side_by_side
from heatproof.results.record import Figures

pytestmark = pytest.mark.slow


def test_the_page_names_the_worst_image_and_keeps_users_text_as_text(model, example):
    names = [f"<b>{name[:4]}|*" for name in model.classes]
    for row in range(12):
        save_png(example[0][row], Path("photos", f"shot-{row}.png"))
    record = hp.audit(hp.load(classes=names), "photos", goals="pp-untargeted", steps=3, batch_size=4)
    page, worst = hp.write_run(record, "a").read_text(), record.samples.sort_values("vulnerability").iloc[-1]
    assert f"The worst case: image {worst['image']}." in page
    assert "<b>Trou" not in page and "&lt;b&gt;" in page
    assert sum(each["images"] for each in record.results.by_class.values()) == 12
    assert "MEASURE 2.9" in page and record.results.settings.data_hash in page
    assert "<b>" not in record._repr_html_() and record.results.verdict.headline in record._repr_html_()
    assert Path("a/summary.md").read_text().startswith(f"## {record.results.verdict.headline}")


def test_maps_and_attacks_plot_themselves(model, images):
    figure = hp.attack(model, images, steps=1).plot(2)
    assert [axes.get_title() for axes in figure.axes[:4]] == ["image", "map", "attacked", "its map"]
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert len(hp.plot(torch.rand(3, 8, 8)).axes) == 3
    assert len(hp.plot(hp.explain(model, images), images).axes) == 12


def test_a_worst_case_over_too_few_goals_is_shown_as_a_bound(model, images, labels):
    def marks(goals):
        results = hp.audit(model, images[:4], labels[:4], goals=goals, steps=2).results
        opening = {name: cells[0].text.split()[0] for name, cells in side_by_side({"a": results}).rows}
        return {name: mark for name, mark in opening.items() if mark in ("≤", "≥", "unknown")}

    assert marks("po,eo-untargeted") == {"Disguised": "≥"}
    assert marks("eo-untargeted") == {"Disguised": "unknown", "Robust accuracy": "≤"}
    assert marks("ep,eo-untargeted") == {}


def test_a_bound_that_says_nothing_is_not_shown_as_a_figure():
    found = Figures(disguised_rate=0, intervals={"disguised_rate": (0, 0.05)})
    assert cell(found, "disguised_rate", ["po"]) == Cell("unknown")
    assert cell(found, "disguised_rate", ["ep"]) == Cell("0.0%", "0.0% to 5.0%")


def test_the_terms_of_a_table_are_explained_wherever_it_is_shown(cli):
    _, printed = cli("audit", "--limit", 4, "--goals", "pp-untargeted", "--steps", 2, "--out", "a")
    for text in (printed, Path("a/summary.md").read_text(), Path("a/report.html").read_text()):
        assert "tries to move the map and keep the prediction" in text and "Vulnerability: the MSE" in text
        assert "Forgeability:" not in text


def test_progress_names_the_eps_of_a_sweep(model, images):
    steps = []
    hp.audit(model, images[:2], goals="po", steps=2, sweep=[2 / 255], progress=lambda doing, _: steps.append(doing))
    assert (steps[0], steps[-1]) == ("po", "po, again at ε = 2/255")
