"""`auto`: for each goal a list of rounds, each run on the images that still need it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heatproof.attacks.base import Attack, AttackResult
from heatproof.attacks.goals import GOALS
from heatproof.attacks.masks import MaskSearch
from heatproof.attacks.queries import QuerySearch
from heatproof.attacks.searches import MOST_WRONG_CLASSES, FlipSearch, MapSearch, best_suited_classes
from heatproof.attacks.sketch import Sketch
from heatproof.systems.base import System
from heatproof.systems.gradient_check import TOLERATED_ERROR
from heatproof.systems.module import ModuleSystem

WORTH_ANOTHER_ROUND = 0.003


class State(NamedTuple):
    system: Any
    result: AttackResult
    gain: Tensor
    """What the round before gained on each image."""


class Round(NamedTuple):
    name: str
    attack: Attack
    images: Callable[[State], Tensor]


def rounds_for(name: str) -> list[Round]:
    goal = GOALS[name]
    sibling = name.partition("-")[2]
    opening = MapSearch("wanted", 0.6, "draw" if goal.explanation == "match" else "anticorrelate", restart=0)
    bolder = MapSearch("held", 1.5, "invert")
    longer = [Round("twice as long, while that helps", MapSearch("held", 0.6, length=2), _still_gaining)] * 3
    rate, begun = 0.2 if goal.explanation == "keep" else 0.5, _aimed if goal.prediction == "change" else _every
    sketch = [
        Round("a short fit of the map's cells", Sketch(rate), begun),
        Round("touch up what that reached", Sketch(0.4 * rate, afresh=False), _rough),
    ]
    if goal.explanation == "ignore":
        return [Round("APGD on cross-entropy", FlipSearch(), _missed)] + [
            Round(f"APGD toward wrong class {rank}", FlipSearch(rank, 1 if rank < 3 else 0.25), _missed_with(rank))
            for rank in range(1, MOST_WRONG_CLASSES + 1)
        ]
    if goal.explanation == "keep":
        return [
            *sketch,
            Round("make a wrong class draw the clean map", MapSearch("wanted", 0.3, "draw", restart=0), _aimed),
            Round("take po's image where the prediction held", Borrow("po"), _missed),
            Round("mend the map of the class that won", MapSearch("held", 0.3), _only_map_left),
            *longer,
        ]
    if goal.prediction == "keep":
        return [
            *sketch,
            Round("attack the predicted class's map", opening, _unsettled),
            Round("bolder steps from a new start", replace(bolder, restart=1), _unsettled),
            *longer,
        ]
    if goal.prediction == "change":
        return [
            *sketch,
            Round("attack a wrong class's map, and make it win", opening, _aimed),
            Round("take po's image where the prediction held", Borrow("po"), _missed),
            Round("bolder steps on the class that won", bolder, _only_map_left),
            *longer,
            Round("try the class whose map suits best", MapSearch("best-suited", 1.0, restart=3), _has_better_class),
            Round("where the prediction held, attack the map alone", Borrow(f"pp-{sibling}"), _missed),
        ]
    return [
        Round("take what keeping the prediction found", Borrow(f"pp-{sibling}", with_history=True), _every),
        Round("take what changing it found", Borrow(f"dual-{sibling}"), _unsettled),
        Round("go on, whichever class wins", MapSearch("predicted", 0.3, length=0.5), _unsettled),
    ]


def mask_rounds_for(name: str) -> list[Round]:
    """For RISE, LIME, occlusion and Kernel SHAP, whose rounds cost too much to go on once the goal is reached."""
    goal, sibling = GOALS[name], name.partition("-")[2]
    further = [
        Round("go on, while that helps", MaskSearch("held", 0.3, number), _held_but_gaining) for number in (1, 2, 3)
    ]
    if goal.prediction == "ignore":
        return [
            Round("take what keeping the prediction found", Borrow(f"pp-{sibling}", with_history=True), _every),
            Round("take what changing it found", Borrow(f"dual-{sibling}"), _held),
        ]
    return [
        Round("raise the score under some masks, and lower it under the others", MaskSearch("wanted", 0.5), _every),
        *[Round("take po's image where the prediction held", Borrow("po"), _missed)] * (goal.prediction == "change"),
        *further,
    ]


def stages(system: System, name: str) -> Iterator[tuple[System, list[Round], Callable[[State], Tensor]]]:
    """Each is a way into the system, its rounds, and the images that it takes over from the stage before."""
    by_queries, of_maps = [Round("random search, by queries alone", QuerySearch(), _held)], name != "po"
    if not isinstance(system, ModuleSystem):
        yield system, by_queries, _every
        return
    masked = of_maps and bool(system.explainer.masking)
    if masked:
        yield system, mask_rounds_for(name), _every
    for number, view in enumerate(system.through_each_surrogate()[: None if of_maps else 1]):
        yield view, rounds_for(name), _held if masked else _unsettled if number else _every
    errors = system.gradient_check.errors if system.gradient_check else {}
    wrong = {part for part, error in errors.items() if error >= TOLERATED_ERROR}
    if "prediction" in wrong:
        yield system.seen_through(), rounds_for(name), _unsettled
    if "prediction" in wrong or (of_maps and (wrong or system.by_transfer)):
        yield system, by_queries, _every


class Auto(Attack[System]):
    def improve(self, system: System, result: AttackResult, chosen: Tensor) -> AttackResult:
        gain = torch.zeros_like(result.score.distance)
        for number, (view, rounds, taken) in enumerate(stages(system, result.criterion.goal.name)):
            left = chosen & taken(State(view, result, gain))
            for _, attack, images in rounds:
                borrows, before = isinstance(attack, Borrow), result.score
                if not (borrows and number):  # the other goal has been through every stage already
                    result = attack.improve(
                        system if borrows else view, result, left & images(State(view, result, gain))
                    )
                gain = result.score.gain_over(before)
            if not result.unsettled.any():
                break
        return result


@dataclass(frozen=True)
class Borrow(Attack[System]):
    """Offer another goal's images. If that goal has not been attacked yet, it is now, on the chosen images alone."""

    goal: str
    with_history: bool = False

    def improve(self, system: System, result: AttackResult, chosen: Tensor) -> AttackResult:
        rows, known = chosen.nonzero()[:, 0], result.known.get(self.goal)
        if not len(rows):
            return result
        other = known or Auto().run(system, result.criterion.batch[rows], GOALS[self.goal])
        result = result.offered(other.best[rows] if known else other.best, rows)
        history = other.history if self.with_history else result.history.crediting(result.score, chosen)
        return replace(result, history=history)


def _every(state: State) -> Tensor:
    return torch.ones_like(state.result.unsettled)


def _unsettled(state: State) -> Tensor:
    return state.result.unsettled


def _rough(state: State) -> Tensor:
    """Images on which a sketch got far, but not as far as it might."""
    result = state.result
    nearly = result.history.scores.distance[:, 0] - result.score.distance > 0.1
    if result.criterion.goal.explanation == "keep":
        nearly = result.score.distance < 0.005
    begun = nearly & ~_missed(state) & (result.history.steps > 0)
    return begun & ~result.criterion.is_near_best(result.best)


def _held(state: State) -> Tensor:
    return ~state.result.success


def _held_but_gaining(state: State) -> Tensor:
    """After a round that borrowed nothing, the gain is 0 and says nothing."""
    return _held(state) & ~_missed(state) & ((state.gain > WORTH_ANOTHER_ROUND) | (state.result.history.steps == 1))


def _aimed(state: State) -> Tensor:
    """The trivial strategy names no class, and takes whichever `po` reaches."""
    return state.result.unsettled & (state.result.criterion.attacker.settings.strategy != "trivial")


def _missed(state: State) -> Tensor:
    return state.result.score.missed


def _missed_with(rank: int) -> Callable[[State], Tensor]:
    """Only as many ranks as there are wrong classes. With a target class, two of them serve as restarts."""

    def images(state: State) -> Tensor:
        batch = state.result.criterion.batch
        return _missed(state) & (rank < (batch.clean.logits.shape[1] if batch.attacker.target_class is None else 3))

    return images


def _only_map_left(state: State) -> Tensor:
    return state.result.unsettled & ~_missed(state)


def _still_gaining(state: State) -> Tensor:
    return _only_map_left(state) & (state.gain > WORTH_ANOTHER_ROUND)


def _has_better_class(state: State) -> Tensor:
    system, result, _ = state
    chosen = _only_map_left(state) & (result.criterion.attacker.target_class is None)
    for rows in filter(len, chosen.nonzero()[:, 0].split(system.batch_size)):
        best = result.best[rows]
        chosen[rows] = best_suited_classes(system, result.criterion[rows], best) != best.predictions
    return chosen
