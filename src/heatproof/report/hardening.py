"""The table and the chart of a hardening run's stages."""

from heatproof.report import charts
from heatproof.report.tables import Cell, Table, number
from heatproof.results.harden import FineTuneResults


def stage_table(training: FineTuneResults) -> Table:
    rows = []
    for place, stage in enumerate(training.stages, 1):
        length = f"{stage.epochs:.3g}" if stage.epochs else "weights averaged with the last that passed"
        texts = f"{255 * stage.eps:.3g}/255", length, f"{stage.lr:.2g}" if stage.lr else "–"
        rows.append((str(place), [*map(Cell, texts), Cell(number("accuracy", stage.accuracy)), Cell(stage.outcome)]))
    return Table(["Stage", "ε in training", "Epochs", "Rate", "Accuracy", "Outcome"], rows)


def stage_chart(training: FineTuneResults) -> str:
    assert training.budget
    original = 100 * training.budget.original_accuracy
    points = [(255 * stage.eps, 100 * stage.accuracy) for stage in training.stages if stage.accuracy is not None]
    levels, accuracies = zip((0, original), *points)
    floor = (0, max(levels)), [original - 100 * training.budget.drop] * 2
    series = {"stages, in order": (levels, accuracies), "end of the budget": floor}
    return charts.lines(series, "ε in training, in 255ths", "Clean accuracy, %", "o-")
