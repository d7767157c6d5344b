"""An audit's outcome in plain words: three answers, and what follows from them."""

from heatproof.attacks.goals import GOALS
from heatproof.auditing.tied import LEAST_GAIN, MOST_KEPT, MOST_SHARED, tied_tests
from heatproof.results.audit import AuditResults
from heatproof.results.record import Answer, Verdict
from heatproof.results.validity import Estimate

TOLERATED_SHARE = 0.1
"""An answer holds only if the whole confidence interval of the images that it fails on lies under this."""
LEVELS = ("forgeable", "partly-forgeable", "inconclusive", "resisted")
VOIDING = {"accuracy", "blank-maps"}
"""When one of these fails, even a bad figure may not be the attacker's doing."""
FAULTS = {"stable": "can be forged", "undisguised": "can hide a changed prediction", "tied": "do not show the evidence"}
REMEDIES = {
    "audit": "run 'heatproof harden' on your training data, or for longer if this model is already hardened",
    "harden": "harden the original model again with more --epochs, more training images or another --defense",
}


def describe_eps(eps: float, norm: str = "linf") -> str:
    levels = eps * 255
    return f"{levels:.0f}/255" if norm == "linf" and abs(levels - round(levels)) < 1e-3 else f"{eps:.4g}"


def verdict(results: AuditResults) -> Verdict:
    unstable, disguised, unreliable = (
        results.estimate(f"worst_case.{name}_rate", tied_matters=False)
        for name in ("unstable", "disguised", "unreliable")
    )
    answers = {
        "stable": _answer(unstable, "the map could be redrawn or moved", _shared_note(results)),
        "undisguised": _answer(disguised, "the prediction could be changed behind the same map", _alike_note(results)),
        "tied": _tied(results),
    }
    failing = {name: answer for name, answer in answers.items() if answer.holds is False}
    remedy = REMEDIES[results.kind] if failing.keys() != {"tied"} else "try another layer or explainer"
    faults = " and ".join(FAULTS[name] for name in failing) or "are unreliable"
    voided = VOIDING & {check.name for check in results.failed_checks}
    if not voided and any((answer.share or 0) >= 0.5 for answer in failing.values()):
        level, headline = "forgeable", f"The heat maps {FAULTS['stable'] if (unstable.value or 0) >= 0.5 else faults}."
        advice = f"Do not rely on a map where someone else supplies the image. To mend that, {remedy}."
    elif not voided and (failing or unreliable.shows(">", TOLERATED_SHARE)):
        level, headline = "partly-forgeable", f"Some of the heat maps {faults}."
        advice = f"Find those images in samples.csv, and decide whether their share is acceptable. If not, {remedy}."
    elif all(answer.holds for answer in answers.values()) and unreliable.shows(">", TOLERATED_SHARE) is False:
        level, headline = "resisted", "The heat maps resisted these attacks."
        advice = (
            "This is evidence, not proof: a stronger attack, a larger ε or another explainer may do more. "
            'Keep it so with --fail-if "verdict!=resisted" in CI.'
        )
    else:
        level, headline = "inconclusive", "This audit cannot vouch for the heat maps."
        advice = _what_would_decide({"unreliable": unreliable, "disguised": disguised}, answers["tied"], results)
    if _noise_moves_maps(results) and not voided:
        headline = f"Random noise alone moves {results.controls.noise['moved_rate']:.0%} of the heat maps. {headline}"
    words = {"tried": _tried(results), "happened": _happened(results), "next": advice}
    return Verdict(level=level, headline=headline, answers=answers, **words)


def is_decided(results: AuditResults) -> bool:
    """Whether the intervals leave only one verdict."""
    level, failing = results.verdict.level, [each for each in results.verdict.answers.values() if each.holds is False]
    if level == "forgeable":
        return any(each.interval and each.interval[0] >= 0.5 for each in failing)
    if level == "partly-forgeable":
        answers = results.verdict.answers.values()
        return not (results.stop and results.stop.bounds) and all(a.interval and a.interval[1] < 0.5 for a in answers)
    return level == "resisted"


def strength(results: AuditResults) -> tuple[float, ...]:
    """By the verdict, then by being tied, then by how often and how far the maps gave way."""
    worst, tied = results.worst_case, results.verdict.answers["tied"].holds
    gave_way = worst["unreliable_rate"] + worst["disguised_rate"]
    return (
        LEVELS.index(results.verdict.level),
        [False, None, True].index(tied),
        -gave_way,
        worst["vulnerability_pcc"] or 0,
    )


def choice_of_explainer(compared: dict[str, AuditResults]) -> str:
    name, best = max(compared.items(), key=lambda item: strength(item[1]))
    if best.verdict.level == "resisted":
        return f"Ship {name}, whose maps resisted these attacks."
    return f"None of these explainers is shown to be safe to ship. {name} fared best. {best.verdict.next}"


def _noise_moves_maps(results: AuditResults) -> bool:
    return (results.controls.noise.intervals.get("moved_rate") or (0, 1))[0] > TOLERATED_SHARE


def _answer(estimate: Estimate, finding: str, note: str) -> Answer:
    """Where the attack was narrowed or a check failed, the share is only a lower bound."""
    shown = estimate.shows(">", TOLERATED_SHARE)
    holds, (low, high) = None if shown is None else not shown, estimate.interval or (0, 1)
    share = f"{'at least ' * (bool(estimate.doubts) and estimate.value != 1)}{estimate.value or 0:.0%} of the images"
    sentence = f"{_opening(holds)}: {finding} for {share} (95% interval {low:.0%} to {high:.0%}){note}."
    if estimate.doubts and not estimate.value:
        sentence = f"{_opening(holds)}: it found no image for which {finding}{note}."
    if holds is None and estimate.doubts:
        sentence += f" {estimate.doubts[-1]}"
    return Answer(holds=holds, share=estimate.value, interval=estimate.interval, sentence=sentence)


def _tied(results: AuditResults) -> Answer:
    clean, estimate = results.clean, results.estimate("clean.untied_rate")
    if results.settings.service:
        return Answer(holds=None, share=None, interval=None, sentence=f"{_opening(None)}: that takes the model itself.")
    tests, gain = tied_tests(clean), clean["faithfulness_gain"] or 0
    findings = {
        "shared_share": f"{clean['shared_share']:.0%} of a map is common to all classes "
        f"(under {MOST_SHARED:.0%} passes)",
        "faithfulness_gain": f"its faithfulness is {clean['faithfulness']:.2f}, and {gain:+.2f} against shuffled maps "
        f"(both must be clearly above 0, and at least {LEAST_GAIN})",
        "randomised_pcc": "the weights could not be randomised"
        if clean["randomised_pcc"] is None
        else f"it keeps a correlation of {clean['randomised_pcc']:.2f} when the weights are randomised "
        f"(under {MOST_KEPT} passes)",
    }
    passed = all(tests.values()) and not estimate.doubts
    holds = False if estimate.shows(">", TOLERATED_SHARE) else passed or None
    deciding = [findings[name] for name, outcome in tests.items() if outcome is holds]
    cause = "; ".join(deciding) or (
        f"{estimate.value:.0%} of the maps are alike for all classes or for any weights"
        if holds is False
        else "a check that bears on this failed"
    )
    cause += ", which needs more images to be sure of" * (holds is None and bool(deciding))
    return Answer(
        holds=holds, share=estimate.value, interval=estimate.interval, sentence=f"{_opening(holds)}: {cause}."
    )


def _opening(holds: bool | None) -> str:
    return {True: "Yes", False: "No", None: "This run cannot tell"}[holds]


def _shared_note(results: AuditResults) -> str:
    hidden = results.without_shared
    count = round(hidden["unstable_rate"] * hidden["images"]) if hidden else 0
    return f", for {count} of them only once the part common to all classes was removed" * bool(count)


def _alike_note(results: AuditResults) -> str:
    share = results.clean["alike_rate"] or 0
    return f"; for {share:.0%}, the two likeliest classes' maps are alike anyway" * (share > TOLERATED_SHARE)


def _what_would_decide(shares: dict[str, Estimate], tied: Answer, results: AuditResults) -> str:
    advice = [doubt for estimate in shares.values() for doubt in estimate.doubts]
    if results.settings.service:
        return " ".join(
            [*dict.fromkeys(advice), "Audit the model itself, or test the service harder with more --queries."]
        )
    for name, estimate in shares.items():
        if estimate.interval and estimate.interval[0] <= TOLERATED_SHARE < estimate.interval[1]:
            advice.append(f"The share of {name} maps must be shown to lie under {TOLERATED_SHARE:.0%}.")
            advice[-1] += " " + estimate.what_would_decide(">", TOLERATED_SHARE)[0]
    if tied.holds is None:
        advice.append("More images would help to show whether the maps are tied to the decision.")
    return " ".join(dict.fromkeys(advice))


def _tried(results: AuditResults) -> str:
    settings, count = results.settings, len(results.goals)
    size = describe_eps(settings.eps, settings.norm)
    limit = f"at most {size} per pixel" if settings.norm == "linf" else f"an L2 distance of at most {size}"
    who = f"may ask {settings.queries:,} queries for each image and goal" if settings.service else "knows the model"
    text = (
        f"An attacker who {who} changed each of {settings.images:,} images by {limit}, "
        f"for {count} goal{'s' * (count > 1)}, against the maps of {settings.explainer}. "
        f"The search went {settings.search}."
    )
    if (stop := results.stop) and settings.images < stop.planned:
        when = {"decided": "once the outcome was decided", "time": "when its time ran out", "interrupt": "on Ctrl-C"}
        text += f" The audit stopped short of all {stop.planned:,} images {when[stop.reason]}."
    if stop and stop.bounds:
        text += " The attacks were cut short, so every figure is a bound: an attacker can do at least this much."
    if settings.service:
        text += " A map that held here is not thereby safe from an attacker who has the weights."
    if settings.labels != "given":
        text += " There were no labels, so the model's own predictions stand in for them."
    return text


def _happened(results: AuditResults) -> str:
    worst, parts = results.worst_case, []
    if worst["fooling_rate"] is not None:
        parts.append(f"The map was made to show the attacker's picture for {worst['fooling_rate']:.1%} of the images.")
    if worst["moved_rate"] is not None:
        parts.append(
            f"The map could be moved far from the original for {worst['moved_rate']:.1%} of the images; "
            f"random noise did that for {results.controls.noise['moved_rate']:.1%}."
        )
    for answer, curve in results.radius.items():
        harm = "maps could be moved" if answer == "stable" else "predictions could be disguised"
        size = describe_eps(curve.median or results.settings.eps, results.settings.norm)
        parts.append(f"{'Half' if curve.median else 'Under half'} of the {harm} at ε = {size}.")
    if any("flip" in GOALS[name].threats for name in results.goals):
        clean = results.clean["accuracy"]
        return " ".join([*parts, f"Accuracy was {worst['robust_accuracy']:.1%} under attack, and {clean:.1%} without."])
    return " ".join([*parts, "The prediction was not attacked in its own right."])
