"""Every defense by name, with its default and its published settings."""

from collections.abc import Callable
from dataclasses import replace

from heatproof.defenses import adversarial, anchor, regularisers
from heatproof.defenses.adversaries import against_goal, against_label, against_own_prediction
from heatproof.defenses.base import Defense, LossWeights, Recipe
from heatproof.errors import InputError, choose
from heatproof.runtime.plugins import import_object
from heatproof.training.schedule import Schedule

DEFAULT_DEFENSE = "anchor"
FINE_TUNING = Recipe(Schedule(epochs=14, lr=0.002, batch_size=512, optimiser="muon", clip=2.0), eps_share=0.8)
ANCHORING = Schedule(epochs=8, lr=0.005, batch_size=16, optimiser="relative", weight_decay=0, clip=1.0, plateau=0.4)
GENTLE = Schedule(epochs=2, lr=0.0005, batch_size=64, clip=2.0)

# Table 9: the rate, λ_p, λ_e1 and λ_e2. A defense with one λ_e has it in both places.
_COLUMNS = ("x-pgd-at", "rar", "x-trades", "x-mart")
TABLE_9: dict[str, list[tuple[float, ...]]] = {
    "po": [(0.02, 0, 4, 4), (0.02, 0, 1, 1), (0.05, 0.5, 1, 2), (0.002, 1, 4, 0.5)],
    "dual-targeted": [(0.05, 0, 1, 1), (0.01, 0, 1, 1), (0.01, 2, 8, 1), (0.0005, 0.5, 2, 0.5)],
    "dual-untargeted": [(0.1, 0, 8, 8), (0.01, 0, 0.5, 0.5), (0.02, 1, 4, 0.5), (0.001, 0.5, 8, 2)],
    "ep": [(0.1, 0, 0.5, 0.5), (0.02, 0, 1, 1), (0.02, 1, 4, 0.5), (0.001, 0.5, 8, 2)],
    "pp-targeted": [(0.01, 0, 1, 1), (0.001, 0, 4, 4), (0.005, 0.5, 0.5, 8), (0.0005, 8, 2, 2)],
    "pp-untargeted": [(0.01, 0, 1, 1), (0.005, 0, 4, 4), (0.05, 1, 2, 4), (0.002, 4, 1, 0.5)],
}


def _published_vanilla(lr: float, prediction: float, weight_decay: float) -> Callable[[str], Recipe]:
    schedule = Schedule(10, lr, 128, "sgd", weight_decay, drops=())
    return lambda goal: Recipe(schedule, LossWeights(prediction), attack_steps=7, softplus=8, published=True)


def _published_regulariser(lr: float, weight_decay: float, default: Recipe) -> Callable[[str], Recipe]:
    schedule = Schedule(200, lr, 128, "adam", weight_decay, drops=(0.5, 0.75))
    return lambda goal: replace(default, schedule=schedule, attack_steps=10, softplus=3, published=True)


def _explanation_aware(name: str, loss: Callable, uses_clean_pass: bool = True, **weights: float) -> Defense:
    def paper(goal: str) -> Recipe:
        lr, *lambdas = TABLE_9[goal.replace("eo-", "pp-")][_COLUMNS.index(name)]
        schedule = Schedule(10, lr, 1000, "sgd", 2e-4, drops=())
        return Recipe(schedule, LossWeights(*lambdas), 7 if goal == "po" else 200, softplus=8, published=True)

    return Defense(
        name,
        loss,
        against_goal,
        replace(FINE_TUNING, weights=LossWeights(**weights)),
        paper,
        True,
        uses_clean_pass,
        _ONE_SIZE,
        tuple(weights),
        version=2,
        used_weights=tuple(weights),
    )


_ONE_SIZE = f"It trains against attacks of one size, and a larger change can undo it. {Defense.limits}"
_NO_WORST_CASE = f"It trains on noise, not on attacks, so no worst case is trained for. {Defense.limits}"
_ATEX = Recipe(GENTLE, refits_batch_norm=True)
_CRC = Recipe(GENTLE, LossWeights(fidelity=0.01, stability=0.1))

DEFENSES = {
    defense.name: defense
    for defense in (
        Defense(
            "anchor",
            anchor.anchor,
            anchor.against_anchor,
            Recipe(ANCHORING, LossWeights(prediction=12), attack_steps=1, eps_ramp=0.3),
            uses_clean_pass=False,
            limits=_ONE_SIZE,
            version=3,
            distils=True,
        ),
        Defense(
            "pgd-at",
            adversarial.pgd_at,
            against_label,
            FINE_TUNING,
            _published_vanilla(0.01, 0, 2e-4),
            uses_clean_pass=False,
            used_weights=(),
            limits=_ONE_SIZE,
        ),
        Defense(
            "trades",
            adversarial.trades,
            against_own_prediction,
            replace(FINE_TUNING, weights=LossWeights(prediction=3)),
            _published_vanilla(0.01, 6, 2e-4),
            limits=_ONE_SIZE,
            version=2,
            used_weights=("prediction",),
        ),
        Defense(
            "mart",
            adversarial.mart,
            against_label,
            replace(FINE_TUNING, eps_share=1.0),
            _published_vanilla(0.01, 5, 3.5e-3),
            limits=_ONE_SIZE,
            version=2,
            used_weights=("prediction",),
        ),
        _explanation_aware("x-pgd-at", adversarial.x_pgd_at, uses_clean_pass=False, fidelity=4),
        _explanation_aware("x-trades", adversarial.x_trades, prediction=2, fidelity=8, stability=4),
        _explanation_aware("x-mart", adversarial.x_mart, prediction=0.5, fidelity=4, stability=2),
        _explanation_aware("rar", adversarial.rar, stability=1),
        Defense(
            "atex",
            regularisers.atex,
            regularisers.atex_points,
            _ATEX,
            _published_regulariser(1.5e-3, 0, _ATEX),
            version=2,
            used_weights=(),
            limits=_NO_WORST_CASE,
        ),
        Defense(
            "crc",
            regularisers.crc,
            regularisers.crc_points,
            _CRC,
            _published_regulariser(1e-3, 0.01, _CRC),
            version=2,
            used_weights=("fidelity", "stability"),
            limits=_NO_WORST_CASE,
        ),
    )
}
DEFENSES["far"] = DEFENSES["x-pgd-at"]


def get_defense(defense: str | Defense) -> Defense:
    if isinstance(defense, str):
        defense = import_object(defense) if ":" in defense else choose("defense", defense, DEFENSES)
    if not isinstance(defense, Defense):
        raise InputError(f"A defense must be a heatproof.defenses.base.Defense, not {type(defense).__name__}.")
    return defense
