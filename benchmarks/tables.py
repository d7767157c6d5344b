"""Write the tables of docs/findings.md from figures.jsonl: `python benchmarks/tables.py`.

Each stands between a comment with its name and `<!-- end -->`.
"""

import json
import re
from pathlib import Path

from measured import by_seed, difference, figure, lines, over_seeds

from heatproof.results.study import ANSWERS
from heatproof.studies.rows import PUBLISHED

PAGE = Path(__file__).parents[1] / "docs" / "findings.md"
QUERIES = 8000
SMALL_EFFECT = 0.02
"""What "makes little difference" allows: the gain that `leak` takes to matter."""
PAPER_AGREEMENT = {"baseline": 66.1, "set": 68.5, "det": 73.0, "let": 73.7}
PAPER_EPOCHS = {"none": 0, "pgd-at": 10, "atex": 200, "crc": 200}
FORGED_MORE = "its FR under `dual-targeted` less `pgd-at`'s"
CLEAN_MAPS = ("Fid", "Spread kept", "Runner-up PCC")
HALVES = ("left-half", "right-half")
HARMS = {
    "po": "robust_accuracy",
    "pp-targeted": "fooling_rate",
    "dual-targeted": "fooling_rate",
    "pp-untargeted": "moved_rate",
    "dual-untargeted": "moved_rate",
}
"""The figure that shows how far each goal was reached."""


def shown(numbers, scale=100, digits=1, sign=""):
    if not numbers:
        return ""
    value, *ends = (f"{scale * number:{sign}.{digits}f}".replace("-", "−") for number in numbers)
    return f"{value} ({' to '.join(ends)})" if ends else value


def distance(numbers):
    return shown(numbers, 1, 3)


def points(numbers):
    return shown(numbers, sign="+")


def failed_checks(audits):
    return ", ".join(sorted({f"`{check}`" for audit in audits for check in audit["failed_checks"]}))


def published(defense, name):
    """Under `dual-targeted`, and for a defense that trains against a goal, as trained against that one."""
    for line in map(json.loads, PUBLISHED.read_text().splitlines()):
        if (line["where"].get("defense"), line["where"].get("goal")) == (defense, "dual-targeted"):
            return f"{100 * line['figures'][name]:.1f}"
    return ""


def defenses():
    yield "Defense", "Epochs", "Clean, %", "Robust, %", "FR, %", "Moved, %", "Vul", "Paper: clean, robust, FR"
    for line in lines("defenses"):
        name, clean, worst = line["where"]["defense"], line["figures"]["clean"], line["figures"]["worst"]
        rates = [shown(worst[rate]) for rate in ("robust_accuracy", "fooling_rate", "moved_rate")]
        theirs = filter(None, (published(name, each) for each in ("accuracy", "robust_accuracy", "fooling_rate")))
        cells = shown(clean["accuracy"]), *rates, distance(worst["vulnerability"]), ", ".join(theirs)
        yield f"`{name}`", f"{line.get('epochs', 0):g}", *cells


def clean_maps(line):
    clean = line["figures"]["clean"]
    return distance(clean["fidelity"][:1]), f"{line['spread_kept']:.0%}", shown(clean["runner_up_pcc"][:1], 1, 2)


def answers():
    yield "Defense", "Stable", "Undisguised", "Tied", *CLEAN_MAPS, "Failed checks"
    for line in lines("defenses"):
        said = [ANSWERS[holds] for holds in line["answers"].values()]
        yield f"`{line['where']['defense']}`", *said, *clean_maps(line), failed_checks([line])


def recipes():
    yield "Defense", "Epochs", "Judged by", "Clean, %", "Robust, %", "FR, %", "Vul", "Failed checks"
    for line in lines("published", scale="auto"):
        name = line["where"]["defense"]
        for attack in ("paper", "auto"):
            for audit in lines("published", scale=attack, defense=name):
                clean, found = audit["figures"]["clean"], audit["figures"]["dual-targeted"]
                rates = map(shown, (clean["accuracy"], found["robust_accuracy"], found["fooling_rate"]))
                cells = *rates, distance(found["vulnerability"][:1]), failed_checks([audit])
                yield f"`{name}`", f"{audit.get('epochs', 0):g}", f"`{attack}`", *cells
        theirs = [published(name, each) for each in ("accuracy", "robust_accuracy", "fooling_rate")]
        yield f"`{name}`", str(PAPER_EPOCHS[name]), "the paper", *theirs, "", ""


def relus_back():
    yield "Defense", "Clean with softplus, %", "with ReLU", "FR on ReLU, %: attack run on softplus", "run on ReLU"
    for line in lines("softplus"):
        cells = [line["figures"][run][rate] for rate in ("accuracy", "fooling_rate") for run in ("softplus", "relu")]
        yield f"`{line['where']['defense']}`", *map(shown, cells)


def against(goal, defense, trained=None):
    return figure(goal, HARMS[goal], "goal-transfer", defense=defense, trained_goal=trained)


def goal_transfer():
    names = {"robust_accuracy": "Robust", "fooling_rate": "FR", "moved_rate": "Moved"}
    goals = [f"{names[rate]} under `{goal}`, %" for goal, rate in HARMS.items()]
    yield "Defense", "Trained against", "Clean, %", *goals, "Failed checks"
    for line in lines("goal-transfer"):
        name, trained = line["where"]["defense"], line["where"].get("trained_goal")
        rates = line["figures"]["clean"]["accuracy"], *(against(goal, name, trained) for goal in HARMS)
        yield f"`{name}`", f"`{trained}`" if trained else "", *map(shown, rates), failed_checks([line])


def goal_transfer_maps():
    yield "Defense", "Trained against", "Disguised under `ep`, %", "Tied", *CLEAN_MAPS
    for line in lines("goal-transfer"):
        name, trained = line["where"]["defense"], line["where"].get("trained_goal")
        cells = shown(line["figures"]["ep"]["disguised_rate"]), ANSWERS[line["answers"]["tied"]], *clean_maps(line)
        yield f"`{name}`", f"`{trained}`" if trained else "", *cells


def fooled(defense, trained, target):
    where = {"defense": defense, "trained_target": trained, "target": target}
    return figure("dual-targeted", "fooling_rate", "target-transfer", **where)


def target_transfer():
    yield "Defense", "Trained against", "Clean, %", *(f"FR toward `{half}`, %" for half in HALVES), "Failed checks"
    for line in lines("target-transfer", target=HALVES[0]):
        name, trained = line["where"]["defense"], line["where"].get("trained_target")
        failed = failed_checks(lines("target-transfer", defense=name, trained_target=trained))
        rates = line["figures"]["clean"]["accuracy"], *(fooled(name, trained, half) for half in HALVES)
        yield f"`{name}`", f"`{trained}`" if trained else "", *map(shown, rates), failed


def agreement(method, name="agreement", extraction=None):
    return by_seed(extraction or ("joint" if method == "joint" else "published"), f"{method} {QUERIES}", name)


def methods():
    yield "Method", "Agreement, %", "Over `baseline`, points", "Over its own shuffled maps, points", "Paper"
    for name in ("baseline", "prada", "milli", "set", "det", "let", "joint"):
        if len(own := agreement(name)) > 1:
            lead = None if name == "baseline" else over_seeds(own, agreement("baseline"))
            gain = over_seeds(own, agreement(name, "shuffled_agreement"))
            yield f"`{name}`", shown(over_seeds(own)), points(lead), points(gain), str(PAPER_AGREEMENT.get(name, ""))


def hardened_leak():
    yield "Model", "Agreement from 256 queries, %", "Without maps", "Largest gain from maps, points"
    for line in lines("hardening-vs-leak"):
        whole, gain = line["figures"]["joint 256"], line["figures"]["largest"]["gain"]
        yield f"`{line['where']['defense']}`", shown(whole["agreement"]), shown(whole["no_map_agreement"]), points(gain)


def above_zero(gap):
    return "held" if gap[1] > 0 else "failed" if gap[2] < 0 else "undecided at this scale"


def most_images(gap):
    """A slight fall is measurable, but guards nothing."""
    return above_zero([end - 0.5 for end in gap])


def small(gap):
    if gap[1] > SMALL_EFFECT or gap[2] < -SMALL_EFFECT:
        return "failed"
    return "held" if gap[1] > -SMALL_EFFECT and gap[2] < SMALL_EFFECT else "undecided at this scale"


def judged(claim, evidence, gap, rule=above_zero):
    return gap and (claim, evidence, points(gap), rule(gap))


def first_paper():
    yield "Finding", "Evidence", "Points", "Here"
    for other in ("atex", "crc"):
        forged = figure("dual-targeted", "fooling_rate", "defenses", defense=other)
        gap = difference(forged, against("dual-targeted", "pgd-at"))
        yield judged(f"Plain adversarial training guards the map better than `{other}`", FORGED_MORE, gap)
    for line in lines("goal-transfer"):
        name, trained = line["where"]["defense"], line["where"].get("trained_goal")
        if trained == "dual-untargeted":
            gap = difference(against(trained, name, trained), against(trained, "pgd-at"))
            claim = f"Plain adversarial training guards the map better than `{name}`"
            yield judged(claim, f"its maps moved by `{trained}` less `pgd-at`'s", gap)
    for line in lines("goal-transfer"):
        if trained := line["where"].get("trained_goal"):
            name, others = line["where"]["defense"], HARMS.keys() - {"po", trained}
            gaps = [difference(against(goal, "none"), against(goal, name, trained)) for goal in others]
            claim = f"`{name}` trained on `{trained}` guards the map against other goals"
            yield judged(claim, "the least fall in FR or moved maps", min(gaps, key=lambda gap: gap[1]), most_images)
    for name in ("x-pgd-at", "x-trades"):
        gaps = [difference(fooled("none", None, b), fooled(name, a, b)) for a, b in (HALVES, HALVES[::-1])]
        gap = min(gaps) if all(gaps) else None
        yield judged(
            f"`{name}` trained on one target guards against another", "the lesser fall in FR", gap, most_images
        )


def second_paper():
    yield "Conclusion", "Evidence", "Points", "Here"
    gap = over_seeds(by_seed("pretraining", "let after 10"), by_seed("pretraining", "let after 1"))
    yield judged("A few epochs of pretraining suffice (conclusion 1)", "`let` after 10 epochs less after 1", gap, small)
    for name in ("set", "det", "let"):
        gap = over_seeds(agreement(name), agreement("baseline"))
        yield judged(f"`{name}` beats a copy that has only labels", "its agreement less `baseline`'s", gap)
    gap = over_seeds(agreement("let"), agreement("let", "shuffled_agreement"))
    yield judged("`let` owes its lead to the maps", "its agreement less that with shuffled maps", gap)
    gap = over_seeds(agreement("let"), agreement("prada"))
    yield judged("`let` beats `prada`", "its agreement less `prada`'s", gap)
    gap = over_seeds(agreement("let", extraction="subset"), agreement("let"))
    claim = "Knowing the training set matters little (conclusion 5)"
    yield judged(claim, "`let` on training images less on others", gap, small)
    gap = over_seeds(agreement("joint"), agreement("joint", "no_map_agreement"))
    yield judged("Maps get more out of each query", "`joint` with maps less without", gap)


TABLES = (first_paper, defenses, answers, recipes, relus_back, goal_transfer, goal_transfer_maps, target_transfer)
TABLES += (second_paper, methods, hardened_leak)


def filled(page):
    def table(found):
        header, *rows = filter(None, next(each for each in TABLES if each.__name__ == found[1])())
        body = [f"| {' | '.join(header)} |", "|" + "---|" * len(header), *(f"| {' | '.join(row)} |" for row in rows)]
        return "\n".join([f"<!-- {found[1]} -->", *(body if rows else []), "<!-- end -->"])

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", table, page, flags=re.S)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
