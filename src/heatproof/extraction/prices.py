"""The owner's question: how many queries buy a good copy, and so how many may a client have?"""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from heatproof.results.leak import Price
from heatproof.results.record import Figures

LEVELS = (0.8, 0.9, 0.95)


def queries_to_reach(level: float, budgets: Sequence[int], agreements: Sequence[float]) -> int | None:
    """Where the curve first gets there, on a logarithmic axis. The first budget stands for any fewer."""
    after = next((at for at, agreement in enumerate(agreements) if agreement >= level), None)
    if not after:
        return None if after is None else budgets[0]
    between = slice(after - 1, after + 1)
    return round(np.exp(np.interp(level, agreements[between], np.log(budgets[between]))))


def queries_saved(curve: Sequence[Figures], control_agreement: float) -> int:
    """How many fewer queries than the last point's reach the control's agreement; at most down to the first point."""
    budgets = [point["queries"] for point in curve]
    needed = queries_to_reach(control_agreement, budgets, [point["agreement"] for point in curve])
    return budgets[-1] - (needed or budgets[-1])


def prices(curve: Sequence[Figures], has_maps: bool) -> list[Price]:
    budgets, without = [point["queries"] for point in curve], "no_map_agreement" if has_maps else "agreement"

    def price(level: float, *figures: str) -> int | None:
        """A thief who is served maps is free to ignore them."""
        return queries_to_reach(level, budgets, [max(point[name] for name in figures) for point in curve])

    def limit(level: float, *figures: str) -> int:
        """The last budget whose interval lies under the level. Fewer queries buy no more, however noisy their mean."""
        short = takewhile(lambda point: all(point[name] < level for name in figures), curve)
        safe = [point for point in short if all(point.intervals[name][1] < level for name in figures)]  # type: ignore[index]
        return safe[-1]["queries"] if safe else 0

    return [
        Price(
            agreement=level,
            with_maps=price(level, "agreement", without) if has_maps else None,
            without_maps=price(level, without),
            rate_limit=limit(level, "agreement", without),
            rate_limit_without_maps=limit(level, without),
        )
        for level in LEVELS
    ]
