"""`heatproof.plot`."""

from collections.abc import Mapping
from io import BytesIO

from matplotlib.figure import Figure
from torch import Tensor

from heatproof.data.pixels import map_thumbnails, thumbnails
from heatproof.report.pictures import coloured, overlay

MOST_ROWS = 16


class Plot(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows it without pyplot having been set up."""
        self.savefig(buffer := BytesIO(), format="png")
        return buffer.getvalue()


def plot(maps: Tensor | Mapping[str, Tensor], images: Tensor | None = None) -> Figure:
    """A row for each of the first 16 maps. With a dict of images and maps, each map lies over the images before it."""
    columns = maps if isinstance(maps, Mapping) else ({} if images is None else {"image": images}) | {"map": maps}
    shown, under = [], None
    for part in (each[:MOST_ROWS] for each in columns.values()):
        if part.ndim == 4:
            shown.append(under := thumbnails(part))
        else:
            shown.append(coloured(map_thumbnails(part)) if under is None else overlay(under, map_thumbnails(part)))
    figure = Plot((1.8 * len(shown), 1.8 * len(shown[0])), layout="constrained")
    for column, title, pictures in zip(figure.subplots(len(shown[0]), len(shown), squeeze=False).T, columns, shown):
        column[0].set_title(title)
        for axes, picture in zip(column, pictures):
            axes.imshow(picture, cmap="gray", vmin=0, vmax=255)
            axes.set_axis_off()
    return figure
