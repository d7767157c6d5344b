"""The attack by queries alone: random search over squares, after Andriushchenko et al.'s Square Attack.

The answer is a whole map, so one query tests four distant squares, and each is judged by the part of the map around it.
"""

import math

import torch
from torch import Tensor

from heatproof.attacks.balls import per_pixel
from heatproof.attacks.base import Search
from heatproof.attacks.criterion import Criterion, Score
from heatproof.attacks.loop import Descent
from heatproof.metrics.logits import logit_scale, margin
from heatproof.metrics.maps import pcc, standardised
from heatproof.runtime.randomness import seeded
from heatproof.systems.base import Outputs, PerImage, System

FLIP_SIDES, MAP_SIDES = (0.3, 0.05), (0.19, 0.05)
"""A square's first and last side, as shares of the image's."""
STRIPED_SHARE = 0.5
"""Networks answer more to stripes than to flat colour, but not to all stripes."""
WANTED_MARGIN, MARGIN_WEIGHT = 0.1, 0.8


class QuerySearch(Search[System]):
    def search(self, system: System, criterion: Criterion, best: Outputs) -> Descent:
        budget, failures = criterion.attacker.queries, system.failures
        generator = seeded("queries", criterion.goal.name, criterion.attacker.settings.seed)
        walk, rows = _Walk(criterion, best), torch.arange(len(best.images), device=best.images.device)
        taken, trace = torch.zeros_like(rows), [criterion.score(best)]
        for step in range(budget):
            if step + system.failures - failures >= budget:
                break
            found = walk.step(system, step, budget, generator)
            better = walk.criterion.score(found).beats(trace[-1][rows])
            best = best.replaced(rows[better], found[better])
            taken[rows] += 1
            trace.append(criterion.score(best))
            held = ~walk.criterion.is_adversarial(best[rows])
            if not held.any():
                break
            walk, rows = (walk, rows) if held.all() else (walk[held], rows[held])
        missed, distance = (torch.stack([getattr(each, part) for each in trace[1:]], 1) for part in vars(trace[0]))
        return Descent(best.images, Score(missed, distance), taken)


class _Walk(PerImage):
    """The present image of each search. It first wins the prediction, and then works on the map without losing that."""

    def __init__(self, criterion: Criterion, start: Outputs) -> None:
        self.criterion, self.held, self.scale = criterion, start, logit_scale(criterion.batch.clean.logits)
        self.signs = self.promising = (start.images - criterion.batch.clean.images).sign()
        self.confirming = torch.zeros_like(self.scale, dtype=torch.bool)
        """The next query tries only those of the last one's squares that helped."""

    def step(self, system: System, step: int, steps: int, generator: torch.Generator) -> Outputs:
        batch, missed = self.criterion.batch, self.criterion.score(self.held).missed
        squares, patterns, regions = self._propose(missed, step / steps, generator)
        signs = self.promising.where(per_pixel(self.confirming), self._painted(squares, patterns))
        if step == 0:  # Square's start: a random sign for each column, where the prediction has to change
            stripes = _signs((*signs.shape[:2], 1, signs.shape[3]), generator).to(signs)
            signs = stripes.where(per_pixel(missed), signs)
        found = system(batch.ball.snap(batch.ball.around(signs)))
        gains = (regions * self._map_gain(found)[:, None]).sum((2, 3))
        helped, still_missed = gains > 0, self.criterion.score(found).missed
        mixed = ~missed & ~self.confirming & (gains.clamp_max(0).sum(1) < -0.3 * gains.clamp_min(0).sum(1))
        better = torch.where(missed == still_missed, self._loss(found) <= self._loss(self.held), missed)
        accepted = (better & ~(mixed & helped.any(1))) | (missed & (step == 0))
        self.promising = self._painted(squares & helped[..., None, None], patterns)
        self.confirming = ~accepted & ~missed & ~self.confirming & helped.any(1) & ~helped.all(1)
        self.signs = signs.where(per_pixel(accepted), self.signs)
        self.held = self.held.replaced(accepted.nonzero()[:, 0], found[accepted])
        return found

    def _loss(self, found: Outputs) -> Tensor:
        criterion, goal = self.criterion, self.criterion.goal
        wanted = criterion.attacker.target_class
        if goal.prediction == "change" and wanted is None:
            gap = -margin(found.logits, criterion.batch.labels) / self.scale
        else:
            gap = margin(found.logits, criterion.wanted_classes()) / self.scale
        likeness = pcc(found.maps, criterion.reference)
        # Bare labels give no margin to lower. Then the class's own map is worn down, which weakens its evidence.
        losing = gap + 1e-3 * pcc(found.maps, criterion.batch.clean.maps)
        penalty = MARGIN_WEIGHT * (gap + WANTED_MARGIN).relu() * (goal.prediction != "ignore")
        return losing.where(
            criterion.score(found).missed, likeness * (1 if goal.explanation == "disrupt" else -1) + penalty
        )

    def _map_gain(self, found: Outputs) -> Tensor:
        """What each pixel of the new map adds to the wanted correlation, to second order."""
        old, new, reference = map(standardised, (self.held.maps, found.maps, self.criterion.reference))
        change, likeness = new - old, pcc(old, reference)[:, None, None]
        gain = (reference - likeness * (old + change / 2)) * change
        return -gain if self.criterion.goal.explanation == "disrupt" else gain

    def _propose(self, missed: Tensor, progress: float, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """N×4 squares, half the image apart: where each lies, its signs, and its part of the map."""
        count, channels, height, width = self.signs.shape

        def draw(*shape: int) -> Tensor:
            return torch.rand(count, *shape, generator=generator).to(self.signs)

        flip, move = (first * (last / first) ** progress**0.5 for first, last in (FLIP_SIDES, MAP_SIDES))
        sides = (torch.where(missed, flip, move)[:, None] * min(height, width) + draw(4)).floor().clamp_min(1)
        corners = torch.tensor([[0, 0], [0, 0.5], [0.5, 0], [0.5, 0.5]]).to(self.signs)
        centres = (draw(1, 2) + corners + 0.15 * draw(4, 2)) % 1
        down = ((torch.arange(height).to(sides) + 0.5) - centres[..., :1] * height)[..., None]
        across = ((torch.arange(width).to(sides) + 0.5) - centres[..., 1:] * width)[..., None, :]
        squares = torch.maximum(down.abs(), across.abs()) <= sides[..., None, None] / 2
        squares[:, 1:] &= ~per_pixel(missed)  # one margin cannot tell four squares apart
        angle, striped = draw(4, 1, 1) * math.pi, draw(4, 1, 1) < STRIPED_SHARE
        frequency = striped * 0.5 / (1 + draw(4, 1, 1) * sides[..., None, None].clamp_max(8) / 2)
        waves = torch.sin(2 * math.pi * (frequency * (down * angle.cos() + across * angle.sin()) + draw(4, 1, 1)))
        patterns = waves.sign()[:, :, None] * _signs((count, 4, channels, 1, 1), generator).to(waves)
        unchanged = ((patterns == self.signs[:, None]) | ~squares[:, :, None]).flatten(2).all(2)
        regions = (-32 * ((down / height) ** 2 + (across / width) ** 2)).softmax(1)
        return squares, patterns.where(~unchanged[..., None, None, None], -patterns), regions

    def _painted(self, squares: Tensor, patterns: Tensor) -> Tensor:
        return (squares[:, :, None] * patterns).sum(1).sign().where(squares.any(1, keepdim=True), self.signs)


def _signs(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(2, shape, generator=generator) * 2 - 1
