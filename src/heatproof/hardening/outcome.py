"""What hardening gained and what it cost, in front of the audit's verdict."""

from heatproof.auditing.verdict import describe_eps
from heatproof.metrics.figures import FIGURES
from heatproof.results.harden import HardenResults
from heatproof.results.record import Verdict
from heatproof.settings.harden import USUAL_ACCURACY_DROP

GAINS = {"robust_accuracy": 1, "unstable_rate": -1, "fooling_rate": -1, "vulnerability": -1}
"""The figures in which a gain counts, and the direction of one."""


def outcome(results: HardenResults) -> Verdict:
    """`results.verdict` is the audit's, and the clean accuracies are those on all the test images."""
    audit, before, training, test = results.verdict, results.before, results.training, results.test
    assert test
    drop, budget = before.clean["accuracy"] - results.clean["accuracy"], training.budget
    allowed, cost = budget.drop if budget else USUAL_ACCURACY_DROP, f"cost {100 * drop:.1f} points of accuracy"
    costly, gains = drop > allowed + 1e-6, _gains(results)
    untied = audit.answers["tied"].holds is False and before.verdict.answers["tied"].holds is not False
    if not training.trained_eps:
        fault = "Hardening gained nothing: this is the original model."
    elif not gains:
        fault = f"Hardening gained nothing that this audit can show{f', and {cost}' * (drop > 0)}."
    elif untied:
        fault = f"Hardening made the maps worse, as they no longer show the evidence{f', and {cost}' * (drop > 0)}."
    else:
        fault = f"Hardening {cost}{f', over the budget of {100 * allowed:g}' * bool(budget)}." * costly
    eps = describe_eps(results.settings.eps)
    sentences = [
        f"On all {test.images:,} test images, accuracy was {before.clean['accuracy']:.1%} before and "
        f"{results.clean['accuracy']:.1%} after.",
        "They come from --data, so the original may have been trained on them, which flatters it. Give --test-data."
        * test.from_training_data,
        training.setback,
        "The model is held to no ε: even at 1/255, a short attack took over a fifth of its accuracy."
        * bool(budget and budget.held_eps == 0),
        f"The hardened model runs softplus (β = {beta:g}) in place of ReLU, so open it with heatproof.load."
        if (beta := dict(training.settings).get("softplus"))
        else "",
        f"The other figures are from the {results.settings.images:,} audited images.",
        *gains,
        audit.happened,
        *(_at_larger_eps(point["eps"], point["robust_accuracy"], point["moved_rate"]) for point in results.sweep[1:]),
    ]
    helped = "Hardening helped, but not enough to pass." * (not fault and audit.level.endswith("forgeable"))
    words = {
        "headline": f"{fault} At ε = {eps}, {audit.headline[0].lower()}{audit.headline[1:]} {helped}".strip(),
        "happened": " ".join(filter(None, sentences)),
    }
    if costly and (budget or not gains) and audit.level == "resisted":
        words |= {"level": "inconclusive", "next": "Keep the original, or harden it again on more images."}
    return audit.model_copy(update=words)


def _gains(results: HardenResults) -> list[str]:
    """A gain counts if the two audits' intervals do not overlap."""
    before, after, sentences = results.before.worst_case, results.worst_case, []
    for name, sign in GAINS.items():
        old, new = before.intervals.get(name), after.intervals.get(name)
        if old and new and min(sign * end for end in new) > max(sign * end for end in old):
            form = ".0%" if FIGURES[name].flag else ".3f"
            sentences.append(f"{FIGURES[name].label} went from {before[name]:{form}} to {after[name]:{form}}.")
    return sentences


def _at_larger_eps(eps: float, robust: float, moved: float | None) -> str:
    maps = "" if moved is None else f", and {moved:.0%} of the maps could be moved"
    return (
        f"At {describe_eps(eps)}, more than it was hardened for, accuracy under these attacks was {robust:.1%}{maps}."
    )
