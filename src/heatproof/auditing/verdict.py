"""An audit's outcome in plain words."""

from typing import Any

from heatproof.attacks.goals import GOALS

TOLERATED_SHARE = 0.1
"""A model has resisted only if the whole confidence interval of its unreliable maps lies under this."""
REMEDIES = {
    "audit": "run 'heatproof harden' on your training data, for longer if this model came from it",
    "harden": "harden the original model again with more --epochs, more training images or another --defense",
}


def describe_eps(eps: float, norm: str = "linf") -> str:
    levels = eps * 255
    return f"{levels:.0f}/255" if norm == "linf" and abs(levels - round(levels)) < 1e-3 else f"{eps:.4g}"


def verdict(results: dict[str, Any]) -> dict[str, Any]:
    share = results["worst_case"]["unreliable_rate"]
    low, high = results["worst_case"]["intervals"]["unreliable_rate"]
    doubts = _doubts(results)
    failed = {check["name"] for check in results["checks"] if not check["passed"]}
    remedy = REMEDIES[results["kind"]]
    if failed & {"accuracy", "determinism", "blank-maps"} or (low <= TOLERATED_SHARE and share < 0.5 and doubts):
        level, headline = "inconclusive", "This audit cannot vouch for the heat maps."
        advice = "Do not rely on these figures yet. " + " ".join(doubts)
    elif share >= 0.5:
        level, headline = "forgeable", "The heat maps can be forged."
        advice = f"Do not treat a map as evidence where someone else supplies the image. To mend that, {remedy}."
    elif low > TOLERATED_SHARE:
        level, headline = "partly-forgeable", "Some of the heat maps can be forged."
        advice = (
            f"Find the affected images in samples.csv, and decide whether that share is acceptable. If not, {remedy}."
        )
    elif high > TOLERATED_SHARE:
        level, headline = "inconclusive", "Too few images to vouch for the heat maps."
        advice = f"The share of unreliable maps may be as high as {high:.0%}. Audit more images."
    else:
        level, headline = "resisted", "The heat maps resisted these attacks."
        if results["worst_case"]["robust_accuracy"] < results["clean"]["accuracy"] / 4:
            headline = "The heat maps resisted these attacks, but the predictions did not."
        advice = (
            "This is evidence, not proof: a stronger attack, a larger ε or another explainer may do more. "
            "Keep it so with --fail-if in CI."
        )
    return {
        "level": level,
        "headline": headline,
        "tried": _tried(results),
        "happened": _happened(results),
        "next": advice,
    }


def _doubts(results: dict[str, Any]) -> list[str]:
    settings = results["settings"]
    terms = {(GOALS[name].prediction, GOALS[name].explanation) for name in results["goals"]}
    covered = all(
        ("ignore", term) in terms or {("keep", term), ("change", term)} <= terms for term in ("match", "disrupt")
    )
    failed = [check["name"] for check in results["checks"] if not check["passed"]]
    doubts = {
        f"Mend the failed checks ({', '.join(failed)}).": failed,
        "The maps were not attacked in every way: run all goals.": not covered,
        "The 'paper' recipe overstates the robustness of defended models: use 'auto'.": settings["recipe"] == "paper",
        "This explainer has no gradient, so it was reached only by transfer, which understates an attacker.": settings[
            "transfer"
        ],
    }
    return [doubt for doubt, holds in doubts.items() if holds]


def _tried(results: dict[str, Any]) -> str:
    settings = results["settings"]
    size = describe_eps(settings["eps"], settings["norm"])
    limit = f"at most {size} per pixel" if settings["norm"] == "linf" else f"an L2 distance of at most {size}"
    count = len(results["goals"])
    text = (
        f"An attacker who knows the model changed each of {settings['images']:,} images by {limit}, "
        f"for {count} goal{'s' * (count > 1)}, against its {settings['explainer']} maps."
    )
    if settings["transfer"]:
        text += " The changes were made against other explainers and measured here by transfer."
    if settings["labels"] != "given":
        text += " There were no labels, so the model's own predictions stand in for them."
    return text


def _happened(results: dict[str, Any]) -> str:
    worst, noise = results["worst_case"], results["controls"]["noise"]
    parts = []
    if worst["fooling_rate"] is not None:
        parts.append(f"The map was made to show the attacker's picture for {worst['fooling_rate']:.1%} of the images.")
    if worst["moved_rate"] is not None:
        parts.append(
            f"The map could be moved far from the original for {worst['moved_rate']:.1%}; "
            f"random noise did that for {noise['moved_rate']:.1%}."
        )
    if any(GOALS[name].prediction == "change" for name in results["goals"]):
        parts.append(
            f"Accuracy was {worst['robust_accuracy']:.1%} under attack, and {results['clean']['accuracy']:.1%} without."
        )
    else:
        parts.append("The prediction was not attacked in its own right.")
    if (results["clean"]["runner_up_pcc"] or 0) > 0.9:
        parts.append("The two likeliest classes get nearly the same map, so it does not say why one of them won.")
    return " ".join(parts)
