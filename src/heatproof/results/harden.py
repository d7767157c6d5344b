"""The results of `heatproof harden`: the audit of the hardened model, with its training and the audit before."""

from heatproof.results.audit import AuditResults, Controls
from heatproof.results.record import Figures, Part, Verdict
from heatproof.results.train import TrainResults


class Before(Part):
    clean: Figures
    goals: dict[str, Figures]
    worst_case: Figures
    controls: Controls
    verdict: Verdict


class Stage(Part):
    eps: float
    epochs: float
    """0 for a step back, which averages the weights with those of the last stage that passed."""
    lr: float | None = None
    accuracy: float | None
    outcome: str
    """passed, over budget or collapsed."""


class Budget(Part):
    """The accuracy that a search for ε could spend, and what it was measured on."""

    drop: float
    images: int
    original_accuracy: float
    from_training_data: bool
    held_eps: float | None = None
    """The largest ε at which a short attack left four fifths of the accuracy on those images. 0 if there is none."""


class FineTuneResults(TrainResults):
    kind: str = "fine-tune"
    limits: str
    """What the defense does not protect."""
    stages: list[Stage] = []
    budget: Budget | None = None
    trained_eps: float | None = None
    """0 if no training could be kept, so that the weights are the original's."""

    @property
    def setback(self) -> str:
        """How training fell short of what was asked, if it did."""
        collapses = sum(stage.outcome == "collapsed" for stage in self.stages)
        if self.trained_eps == 0:
            cause = "collapsed" if collapses == len(self.stages) else "cost more accuracy than the budget allows"
            return f"Every training {cause}, so the weights are the original's."
        if collapses and self.trained_eps:
            return (
                f"Training collapsed {'once' if collapses == 1 else f'{collapses} times'}, and went back to go on at "
                f"a lower rate. It ended at an ε of {255 * self.trained_eps:.3g}/255."
            )
        return ""


class HeldOut(Part):
    """The images that the clean accuracies are over."""

    images: int
    from_training_data: bool


class HardenResults(AuditResults):
    training: FineTuneResults
    before: Before
    test: HeldOut | None = None
