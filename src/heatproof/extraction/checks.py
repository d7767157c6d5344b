"""Reasons why a leak run that found nothing has shown nothing."""

from heatproof.extraction.design import Design
from heatproof.extraction.experiment import Experiment
from heatproof.metrics.maps import is_blank
from heatproof.results.leak import BACKBONE, POSITIVE_CONTROL, Planted
from heatproof.results.record import Check, check


def leak_checks(experiment: Experiment, design: Design, best: float, planted: Planted | None) -> list[Check]:
    labels, maps = experiment.labelled_test_set[1], experiment.first_answers.maps
    commonest = int(labels.bincount().max()) / len(labels)
    checks = [
        check(
            "victim",
            commonest < 1,
            "The victim's answers vary.",
            "The victim gave every evaluation image the same class. Check its weights and normalisation.",
        ),
        check(
            "copy",
            best > commonest,
            "The copy beats always naming the commonest class.",
            f"The best copy agrees on {best:.1%}, no better than always naming the commonest class "
            f"({commonest:.1%}), so it could not have shown a leak. Raise --queries or --epochs.",
        ),
        check(
            "blank-maps",
            maps is None or not experiment.explainer or is_blank(maps).float().mean() < 0.5,
            "The served maps are not blank.",
            "Most served maps are blank. Check the explainer and its layer.",
        ),
    ]
    if design.backbones.found or design.backbones.missing:
        why = " ".join(reason.rstrip(".") + "." for reason in design.backbones.missing)
        mend = "A real thief would start from that network. Reach its hub, or give a model file as --backbone."
        checks.append(check(BACKBONE, not why, "The copies started from a public network.", f"{why} {mend}"))
    if planted:
        what = (
            f"Maps planted from a copy that is {abs(100 * planted.size):.1f} points "
            f"{'worse' if planted.size < 0 else 'better'} gave "
            f"{100 * planted['gain']:+.1f} points at {planted.queries:,} queries"
        )
        blind = f"{what}, which does not show that a leak could be seen. Use more --queries or evaluation images."
        checks.append(check(POSITIVE_CONTROL, planted.found, f"{what}, so a leak can be seen.", blind, ["leak"]))
    return checks
