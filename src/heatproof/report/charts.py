"""Charts, as images that can be embedded in a page."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

Series = Mapping[str, tuple[Sequence[Any], Sequence[Any]]]
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "heatproof",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


def lines(series: Series, x: str, y: str, style: str = "-") -> str:
    """`style` is a Matplotlib format: '-' for curves, 'o-' for a few measurements, 'o' or '.' for a scatter."""
    with _chart(x, y) as (axes, url):
        for name, (xs, ys) in series.items():
            axes.plot(xs, [float("nan") if value is None else value for value in ys], style, label=name)
    return url[0]


def bars(
    names: Sequence[str],
    series: Mapping[str, Sequence[float | None]],
    x: str,
    stacked: bool = False,
    width: float = 5.4,
) -> str:
    with _chart(x, "", width, 1.4 + len(names) * (0.22 if stacked else 0.12 + 0.1 * len(series))) as (axes, url):
        thickness, left = 0.8 if stacked else 0.8 / len(series), [0.0] * len(names)
        for number, (name, values) in enumerate(series.items()):
            lengths = [value or 0 for value in values]
            offset = 0 if stacked else (number - (len(series) - 1) / 2) * thickness
            axes.barh([row + offset for row in range(len(names))], lengths, thickness, left, label=name)
            left = [a + b * stacked for a, b in zip(left, lengths)]
        axes.set_yticks(range(len(names)), names)
        axes.invert_yaxis()
    return url[0]


@contextmanager
def _chart(x: str, y: str, width: float = 5.4, height: float = 3.8) -> Iterator[tuple[Any, list[str]]]:
    url: list[str] = []
    with matplotlib.rc_context(STYLE):
        figure = Figure((width, height), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel=x, ylabel=y)
        yield axes, url
        figure.legend(loc="outside upper center", ncols=3)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    url.append("data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode())
