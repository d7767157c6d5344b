"""The results of an audit, and what each figure in them can show."""

from collections.abc import Iterable

from heatproof.attacks.goals import GOALS, Goal
from heatproof.metrics.figures import FIGURES, Figure, figures_of
from heatproof.results.record import Figures, Part, Results
from heatproof.results.validity import Estimate

GOALS_NEEDED = {
    "flip": [{goal.name} for goal in GOALS.values() if goal.prediction == "change"],
    "disguise": [{"ep"}],
    "redraw": [{"eo-targeted"}, {"pp-targeted", "dual-targeted"}],
    "move": [{"eo-untargeted"}, {"pp-untargeted", "dual-untargeted"}],
}
"""For each threat, the sets of goals that attack it in full."""


def lacking_goals(threats: Iterable[str], goals: Iterable[str]) -> list[str]:
    """What must be added to the goals before they attack these threats in full."""
    run, needed = set(goals), [GOALS_NEEDED[threat] for threat in threats]
    return sorted({goal for sets in needed if not any(each <= run for each in sets) for goal in sets[0]})


class Audited(Part):
    """What was tested, and how. All of `AuditSettings` stands beside these."""

    images: int
    classes: int
    labels: str
    explainer: str
    transfer: bool
    search: str = ""
    """How the search reached the maps, in words."""
    service: bool = False
    queries: int | None = None
    recipe: str
    eps: float
    norm: str
    strategy: str
    objective: str
    target_class: int | str | None


class Controls(Figures):
    noise: Figures
    spread: float | None
    contrast: float | None
    blank_maps: int


class Curve(Part):
    steps: list[int]
    prediction_as_wanted: list[float]
    map_term: list[float | None]
    success: list[float] = []
    """The share of the images whose search had ended in success."""


class RadiusCurve(Part):
    eps: list[float]
    broken: list[float]
    """The share of the images on which the answer could be broken at that ε or a smaller one."""
    median: float | None
    """None if half of the images or more held at every ε."""


class Stop(Part):
    """Of a run that was free to stop early. Its intervals allow for that."""

    reason: str
    """decided, time, interrupt, or complete."""
    planned: int
    """The images that it would have attacked."""
    look: int
    bounds: bool = False
    """The attacks were cut short, so each figure is only a bound on what an attacker can do."""


class AuditResults(Results):
    settings: Audited
    stop: Stop | None = None
    clean: Figures
    goals: dict[str, Figures]
    worst_case: Figures
    by_class: dict[str, Figures] = {}
    radius: dict[str, RadiusCurve] = {}
    without_shared: Figures | None = None
    """The maps that held and have a large part common to all classes, attacked again without it."""
    controls: Controls
    convergence: dict[str, Curve]
    sweep: list[Figures] = []
    compared: dict[str, "AuditResults"] = {}
    """For several labels or explainers, the results of each. The other fields are then the weakest one's."""

    def estimate(self, path: str, tied_matters: bool = True) -> Estimate:
        """The figure at a path such as `worst_case.fooling_rate` or `goals.po.robust_accuracy`."""
        part, *names = path.split(".")
        figures, figure = self.goals[names[0]] if part == "goals" else getattr(self, part), FIGURES.get(names[-1])
        goal = GOALS[names[0]] if part == "goals" else None
        threats = set(figure.threats if figure else ()) or (goal.threats if goal else set())
        doubts = [
            f"The {check.name} check failed."
            for check in self.failed_checks
            if check.bears_on is None or threats & set(check.bears_on)
        ]
        if figure and threats:
            doubts += self._gaps_in_the_attack(figure, goal, threats)
        tied = self.verdict.answers.get("tied")
        untied = tied and (not tied.holds if names[-1] == "unreliable_rate" else tied.holds is False)
        if tied_matters and untied and threats - {"flip"}:
            doubts.append("The maps are not shown to be tied to the decision.")
        value = figures[names[-1]]
        interval = figures.intervals.get(names[-1]) if figure or value is None else (value, value)
        return Estimate(value, interval, {"images": self.settings.images}, tuple(doubts), bool(figure and figure.flag))

    def _gaps_in_the_attack(self, figure: Figure, goal: Goal | None, threats: set) -> list[str]:
        settings, of_maps = self.settings, bool(threats - {"flip"})
        if goal:
            gaps = [] if threats <= goal.threats else [f"The goal {goal.name} does not attack it."]
        else:
            lacking = lacking_goals(threats, self.goals)
            gaps = [f"Add {' and '.join(lacking)} to --goals."] if lacking else []
        picks_a_class = bool(figure.threats) and (goal is None or goal.prediction != "keep")
        narrowings = {
            "The attacks were cut short.": bool(self.stop and self.stop.bounds),
            "Use --recipe auto, since other attacks may overstate robustness.": settings.recipe != "auto",
            "Leave out --target-class, which spares all other classes.": picks_a_class
            and settings.target_class is not None,
            "Leave out --strategy.": picks_a_class and of_maps and settings.strategy != "highest-wrong",
            f"Use --objective {figure.objective}.": "move" in threats and settings.objective != figure.objective,
            "The explainer has no true gradient, so its maps were reached only by transfer.": of_maps
            and settings.transfer,
            "What held against queries alone is not thereby safe from an attacker with the weights.": settings.service,
        }
        return gaps + [mend for mend, applies in narrowings.items() if applies]


def figure_ranges(goals: Iterable[str] | None = None) -> dict[str, tuple[float, float]]:
    """Where results.json will have a figure, the worst case first."""
    parts = ["worst_case", "clean", *(f"goals.{goal}" for goal in goals or GOALS)]
    ranges = {f"{part}.{figure.name}": figure.limits() for part in parts for figure in figures_of(part)}
    return ranges | {"controls.spread": (0, 1), "controls.blank_maps": (0, float("inf"))}
