"""The headline of a hardening run follows from its figures."""

from pathlib import Path

import pytest

import heatproof as hp
from heatproof.hardening.outcome import outcome
from heatproof.results.harden import Budget, HeldOut
from heatproof.results.record import Answer, Figures, Verdict


def verdict_of(robust, accuracy, tied=True, budget=None, held_eps=None, level="resisted"):
    """For an original with 90% clean and 10% robust accuracy, and a hardened model whose maps resisted."""

    def attacked(value):
        return Figures(robust_accuracy=value, intervals={"robust_accuracy": (value - 0.05, value + 0.05)})

    def audited(holds):
        answers = {"tied": Answer(holds=holds, share=0, interval=None, sentence="")}
        return Verdict(level=level, headline="The maps resisted.", answers=answers)

    results = hp.open_run(Path(__file__).parents[1] / "format-1/harden").results
    before, results.test = results.before, HeldOut(images=500, from_training_data=False)
    before.clean, before.worst_case, before.verdict = Figures(accuracy=0.9), attacked(0.1), audited(True)
    results.clean, results.worst_case, results.verdict = Figures(accuracy=accuracy), attacked(robust), audited(tied)
    results.training.trained_eps = results.settings.eps = 2 / 255
    measured = {"images": 9, "original_accuracy": 0.9, "from_training_data": False, "held_eps": held_eps}
    results.training.budget = budget and Budget(drop=budget, **measured)
    return outcome(results)


@pytest.mark.parametrize(
    ("figures", "opening", "level"),
    [
        ((0.7, 0.87, True, 0.05), "At ε = 2/255, the maps resisted.", "resisted"),
        ((0.7, 0.83, True, 0.05), "Hardening cost 7.0 points of accuracy, over the budget of 5.", "inconclusive"),
        ((0.7, 0.83, True, 0.1), "At ε", "resisted"),
        ((0.7, 0.78), "Hardening cost 12.0 points of accuracy. At", "resisted"),
        ((0.15, 0.9), "Hardening gained nothing that this audit can show. At", "resisted"),
        ((0.15, 0.6), "Hardening gained nothing that this audit can show, and cost 30.0 points", "inconclusive"),
        ((0.7, 0.9, False), "Hardening made the maps worse", "resisted"),
    ],
)
def test_the_headline_opens_with_what_went_wrong(figures, opening, level):
    verdict = verdict_of(*figures)
    assert verdict.headline.startswith(opening)
    assert verdict.level == level
    assert ("went from 10% to" in verdict.happened) == (figures[0] == 0.7)


@pytest.mark.parametrize("held_eps", [None, 0, 2 / 255])
def test_a_model_that_is_held_to_no_eps_is_said_to_be(held_eps):
    assert ("held to no ε" in verdict_of(0.7, 0.87, budget=0.05, held_eps=held_eps).happened) == (held_eps == 0)


@pytest.mark.parametrize(
    ("robust", "level", "said"),
    [
        (0.7, "forgeable", True),
        (0.7, "partly-forgeable", True),
        (0.7, "inconclusive", False),
        (0.15, "forgeable", False),
    ],
)
def test_a_gain_that_falls_short_ends_the_headline(robust, level, said):
    assert verdict_of(robust, 0.9, level=level).headline.endswith("helped, but not enough to pass.") == said
