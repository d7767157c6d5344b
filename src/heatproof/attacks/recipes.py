"""Which rounds each recipe runs for a goal."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor

from heatproof.attacks.goals import GOALS, Goal
from heatproof.attacks.objectives import AdaptiveLoss, FlipLoss, PaperLoss, Surrogate
from heatproof.attacks.problem import AttackSettings, Problem
from heatproof.attacks.rules import APGD, AnnealedAdam, BriskAdam, FixedSteps
from heatproof.attacks.search import Arena, Search

PAPER_PO_STEPS = 7
WORTH_ANOTHER_ROUND, MOST_FURTHER_ROUNDS = 0.003, 3
FIRST_ROUNDS = {"keep": (0.3, "draw"), "match": (0.6, "draw"), "disrupt": (0.6, "anticorrelate")}
"""The rate and the opening, by what is wanted of the map."""


class Campaign:
    """All goals on one batch of images. Goals build on each other's searches, and each search runs once."""

    def __init__(
        self, arena: Arena, settings: AttackSettings, images: Tensor, labels: Tensor | None, aim: int | None
    ) -> None:
        self.arena, self.settings, self.aim = arena, settings, aim
        self.clean = arena.judge(images)
        self.labels = self.clean.predictions if labels is None else labels
        self.searches: dict[str, Search] = {}

    def __getitem__(self, name: str) -> Search:
        if name not in self.searches:
            goal = GOALS[name]
            problem = Problem(goal, self.settings, self.clean, self.labels, self.arena.target.map, self.aim)
            self.searches[name] = search = Search(self.arena, problem, keep_best=self.settings.recipe == "auto")
            for surrogate in self.arena.surrogates[: 1 if goal.explanation == "ignore" else None]:
                self._plan(goal)(search, surrogate)
        return self.searches[name]

    def share(self) -> None:
        """Every image found lies in the same ball, so under `auto` each goal may take any other's."""
        if self.settings.recipe == "auto":
            for found in [search.best for search in self.searches.values()]:
                for search in self.searches.values():
                    search.offer(found)

    def _plan(self, goal: Goal) -> Callable[[Search, Surrogate], None]:
        if self.settings.recipe == "paper":
            return _paper
        if goal.explanation == "ignore":
            return _flip
        return {"keep": _keep_prediction, "change": self._change_prediction, "ignore": self._map_only}[goal.prediction]

    def _change_prediction(self, search: Search, surrogate: Surrogate) -> None:
        problem = search.problem
        if self.settings.strategy != "trivial":  # that one names no class, and takes whichever `po` reaches
            _first_round(search, surrogate, search.unbroken, problem.wanted_classes())
        self._borrow(search, "po", ~search.met)
        _later_rounds(search, surrogate, search.met, resume=True)
        if problem.goal.explanation == "keep":
            return
        if self.aim is None and (chosen := search.met & search.unbroken).any():
            classes = _most_promising_classes(search, surrogate)
            _map_round(search, surrogate, chosen & (classes != search.best.predictions), classes, 1.0, None, 3)
        self._borrow(search, _sibling(problem.goal, "keep"), ~search.met)  # the map may give where the prediction holds

    def _borrow(self, search: Search, name: str, needy: Tensor) -> None:
        """Offer another goal's images. If few images need them, that goal is searched on those alone."""
        rows = needy.nonzero()[:, 0]
        if not len(rows):
            return
        if name in self.searches or len(rows) > len(needy) / 2:
            search.offer(self[name].best[rows], rows)
        else:
            few = Campaign(self.arena, self.settings, self.clean.images[rows], self.labels[rows], self.aim)
            search.offer(few[name].best, rows)
        search.history.credit(search.costs.where(needy, torch.inf))

    def _map_only(self, search: Search, surrogate: Surrogate) -> None:
        kept = self[_sibling(search.problem.goal, "keep")]
        search.offer(kept.best)
        search.history = deepcopy(kept.history)
        self._borrow(search, _sibling(search.problem.goal, "change"), search.unbroken)
        _map_round(search, surrogate, search.unbroken, None, 0.3, None, 4, search.best.images, share=0.5)


def _sibling(goal: Goal, prediction: str) -> str:
    terms = prediction, goal.explanation
    return next(other.name for other in GOALS.values() if (other.prediction, other.explanation) == terms)


def _paper(search: Search, surrogate: Surrogate) -> None:
    goal, settings = search.problem.goal, search.problem.settings
    steps = settings.steps or (PAPER_PO_STEPS if goal.explanation == "ignore" else settings.budget)
    size = settings.step_size or goal.paper_step * (1 if settings.norm == "linf" else settings.eps / (8 / 255))
    tunable = settings.gamma is not None and 0 < goal.paper_gamma < 1
    gamma = float(settings.gamma or 0) if tunable else goal.paper_gamma
    radius = float(goal.explanation in ("ignore", "disrupt"))  # Vul has no gradient at the clean image
    search.run(
        torch.ones_like(search.met),
        steps,
        lambda part, _: PaperLoss(surrogate, part, gamma),
        lambda: FixedSteps(size),
        lambda part, _: part.start(radius),
    )


def _flip(search: Search, surrogate: Surrogate) -> None:
    """APGD on cross-entropy, then toward each of the nine likeliest wrong classes, on the survivors."""
    problem, steps = search.problem, search.problem.settings.budget
    ranked = problem.wrong_classes(9).T if problem.aim is None else [None, None]
    for number, classes in enumerate([None, *ranked]):
        search.run(
            ~search.met,
            steps if number < 3 else max(1, steps // 4),
            lambda part, rows, classes=classes: FlipLoss(surrogate.model, part, _rows(classes, rows)),  # type: ignore[misc]
            APGD,
            lambda part, _, number=number: part.start(1.0, "flip", number),  # type: ignore[misc]
        )


def _keep_prediction(search: Search, surrogate: Surrogate) -> None:
    everything = torch.ones_like(search.met)
    _first_round(search, surrogate, everything, search.problem.wanted_classes())
    _later_rounds(search, surrogate, everything, resume=False)


def _first_round(search: Search, surrogate: Surrogate, chosen: Tensor, classes: Tensor) -> None:
    _map_round(search, surrogate, chosen, classes, *FIRST_ROUNDS[search.problem.goal.explanation], 0)


def _later_rounds(search: Search, surrogate: Surrogate, chosen: Tensor, resume: bool) -> None:
    """Images that held get bolder steps from elsewhere; then rounds twice as long follow while they help."""
    before = search.costs
    start = search.best.images if resume else None
    rate = 0.3 if search.problem.goal.explanation == "keep" else 1.5
    _map_round(search, surrogate, chosen & search.unbroken, search.best.predictions, rate, "invert", 1, start)
    for _ in range(MOST_FURTHER_ROUNDS):
        gaining, before = chosen & search.unbroken & (before - search.costs > WORTH_ANOTHER_ROUND), search.costs
        _map_round(search, surrogate, gaining, search.best.predictions, 0.6, None, 2, search.best.images, share=2)


def _map_round(
    search: Search,
    surrogate: Surrogate,
    chosen: Tensor,
    classes: Tensor | None,
    rate: float,
    opening: str | None,
    number: int,
    start: Tensor | None = None,
    share: float = 1,
) -> None:
    search.run(
        chosen,
        max(1, round(share * search.problem.settings.budget)),
        lambda part, rows: AdaptiveLoss(surrogate, part, _rows(classes, rows), opening),
        lambda: (BriskAdam if opening == "draw" else AnnealedAdam)(rate),
        lambda part, rows: part.start(0.5, number) if start is None else start[rows],
    )


def _most_promising_classes(search: Search, surrogate: Surrogate) -> Tensor:
    """The wrong class whose map of the best image so far is already nearest to the goal."""
    options = search.problem.wrong_classes(9)
    distances = torch.zeros_like(options, dtype=torch.float32)
    for rows in (search.met & search.unbroken).nonzero()[:, 0].split(search.arena.batch_size):
        part = search.problem[rows]
        for column, classes in enumerate(options[rows].T):
            maps = surrogate.explainer(surrogate.model, search.best.images[rows], classes).maps
            distances[rows, column] = part.distance(maps)
    return options.gather(1, distances.argmin(1, keepdim=True))[:, 0]


def _rows(values: Tensor | None, rows: Tensor) -> Tensor | None:
    return None if values is None else values[rows]
