"""A leak run's outcome in plain words, with what to serve."""

from heatproof.results.leak import BACKBONE, LeakResults, Served
from heatproof.results.record import Verdict

USEFUL_CLOSENESS, USEFUL_FAITHFULNESS = 0.6, 0.7
"""A served map must keep this PCC with the raw one, and this share of its deletion faithfulness."""


def recommend(serving: list[Served]) -> str | None:
    """Of the settings that stay useful and beat the raw map (the first row), the one that leaks least."""
    if not serving:
        return None
    raw, *others = serving
    useful = [
        row
        for row in others
        if row.closeness >= USEFUL_CLOSENESS
        and (raw.faithfulness is None or (row.faithfulness or 0) >= USEFUL_FAITHFULNESS * raw.faithfulness)
        and row.gain < raw.gain
    ]
    return min(useful, key=lambda row: row.gain).setting if useful else None


def verdict(results: LeakResults) -> Verdict:
    settings, leak, gain = results.settings, results.leak, results.estimate("leak.gain")
    tried = (
        f"An adversary with {settings.queries:,} queries trained a copy on the {settings.served}. "
        f"Copies were compared with the victim on {settings.evaluation_images:,} other images."
    )
    unaided = any(check.name == BACKBONE for check in results.failed_checks)
    lacking = " A pretrained backbone could not be had, so a real thief would do better." * unaided

    def saying(level: str, headline: str, happened: str, advice: str) -> Verdict:
        happened += _price(results)
        return Verdict(level=level, headline=headline + lacking, tried=tried, happened=happened, next=advice)

    if gain.value is None or gain.interval is None:
        happened = f"The best copy agreed on {max(figures.agreement for figures in results.methods.values()):.1%}."
        advice = "To measure a leak, serve maps and use a method that learns from them, such as joint."
        return saying("neutral", "No maps were used, so no leak was measured.", happened, advice)
    low, high = (100 * end for end in gain.interval)
    control = "shuffled" if leak.control == "shuffled" else "no"
    caveat = ", from one seed, which understates it" if leak.seeds == 1 else ""
    curve = len(results.methods[str(leak.method)].curve) > 1
    happened = (
        f"At {leak.queries:,} queries, where the maps gave most, the copy ({leak.copy_name}) agreed on "
        f"{leak.agreement:.1%} with them, and on {leak.control_agreement:.1%} with {control} maps. "
        f"The gain is {100 * gain.value:+.1f} points (95% interval {low:+.1f} to {high:+.1f}"
        f"{' for the largest gain at any budget' * curve}{caveat})."
    )
    if gain.shows(">", 0):
        if leak.queries_saved:
            happened += f" Of all {settings.queries:,} queries, the maps save about {leak.queries_saved:,}."
        return saying("leak", "The maps help to copy the model.", happened, _serving_advice(results))
    matters = f"a gain of {100 * settings.min_gain:g} points"
    if gain.shows(">", settings.min_gain) is not False:
        wide = gain.interval[1] > settings.min_gain
        opening = f"The interval does not rule out {matters}." if wide else "A small gain means nothing in this run."
        reasons = gain.what_would_decide(">", settings.min_gain, with_interval=False)
        advice = " ".join([opening, *reasons, "Meanwhile, treat the maps as if they leaked, and limit queries."])
        return saying("inconclusive", "This run cannot tell whether the maps leak.", happened, advice)
    start = " from nothing" if dict(settings).get("backbone") == "none" else ""
    advice = (
        f"The test is not blind: it found a leak that was planted as a control. For these copies{start}, {matters} is "
        "ruled out at every budget. Another adversary may still gain what this one did not. "
        "The answers alone give a copy too, so limit queries."
    )
    return saying("neutral", "No leak was shown.", happened, advice)


def _price(results: LeakResults) -> str:
    """For the highest agreement that was reached."""
    for price in reversed(results.prices):
        if needed := [count for count in (price.with_maps, price.without_maps) if count]:
            limit = f"A limit of {price.rate_limit:,} for each client keeps it below that."
            return f" {min(needed):,} queries buy a copy that agrees on {price.agreement:.0%}. " + (
                limit if price.rate_limit else "No rate limit that was tried is sure to prevent that."
            )
    return ""


def _serving_advice(results: LeakResults) -> str:
    serving, chosen = results.serving, results.recommendation
    if not serving:
        return "Limit queries per client, and compare safer maps with --serve."
    if chosen is None:
        return (
            "No setting tried both leaked less and stayed useful. Limit queries, or serve maps only to trusted clients."
        )
    row = next(row for row in serving if row.setting == chosen)
    doubt = "" if row.reduction_interval[0] > 0 else " That drop is within the noise of this run."
    how = f' In your serving code: heatproof.serving.protect(maps, "{chosen}").' if ":" in chosen else ""
    return (
        f"Serve {chosen}: at {row.queries:,} queries it cut the gain from {100 * serving[0].gain:+.1f} to "
        f"{100 * row.gain:+.1f} points, with a PCC of {row.closeness:.2f} to the raw map.{doubt}{how}"
    )
