"""Every attack by name, and users' own."""

from typing import Any

from torch import Tensor

from heatproof.attacks.auto import Auto
from heatproof.attacks.base import Attack, AttackResult
from heatproof.attacks.searches import PaperSearch
from heatproof.errors import InputError, choose
from heatproof.runtime.plugins import import_object
from heatproof.systems.module import ModuleSystem


class Paper(Attack[ModuleSystem]):
    """The published attack. With several surrogates, it runs on each and the best counts."""

    default_steps = 500

    def improve(self, system: ModuleSystem, result: AttackResult, chosen: Tensor) -> AttackResult:
        views = system.through_each_surrogate()[: 1 if result.criterion.goal.explanation == "ignore" else None]
        for view in views:
            result = PaperSearch(keeps_best=len(system.surrogates) > 1).improve(view, result, chosen)
        return result


ATTACKS: dict[str, Attack] = {"auto": Auto(), "paper": Paper()}


def get_attack(recipe: Any) -> Attack:
    if isinstance(recipe, str):
        recipe = import_object(recipe) if ":" in recipe else choose("recipe", recipe, ATTACKS)
    if not isinstance(recipe, Attack):
        raise InputError(f"A recipe of your own must be a heatproof.attacks.base.Attack, not {type(recipe).__name__}.")
    return recipe
