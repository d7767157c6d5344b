"""The adversary's only door to the victim."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from heatproof.errors import InputError
from heatproof.extraction.victim import Answers


class BudgetSpent(InputError):
    pass


@dataclass(frozen=True)
class Policy:
    """What is let out of the victim's full answer."""

    scores: Callable[[Tensor], Tensor] | None = None
    """None serves only the label."""
    maps: Callable[[Tensor], Tensor] | None = None


class Oracle:
    def __init__(self, answer: Callable[[Tensor], Answers], policy: Policy, budget: int) -> None:
        self._answer, self._policy = answer, policy
        self.budget, self.spent = budget, 0

    def ask(self, images: Tensor) -> Answers:
        """Every image counts, even one whose answer was stored."""
        if self.spent + len(images) > self.budget:
            raise BudgetSpent(
                f"{len(images)} more queries would pass the budget: {self.spent} of {self.budget} are spent."
            )
        full, policy = self._answer(images), self._policy
        self.spent += len(images)
        scores = policy.scores(full.scores) if policy.scores and full.scores is not None else None
        return Answers(full.labels, scores, policy.maps(full.maps) if policy.maps and full.maps is not None else None)
