"""The budgets, methods and serving settings of a leak run. Making the design asks the victim nothing."""

from heatproof.errors import InputError
from heatproof.extraction.backbones import Backbones, open_backbones
from heatproof.extraction.countermeasures import DEFAULT_SETTINGS
from heatproof.extraction.experiment import FEWEST_IMAGES, Experiment
from heatproof.extraction.methods import METHODS
from heatproof.results.leak import STRONGEST

FIRST_BUDGET = 16


class Design:
    def __init__(self, experiment: Experiment) -> None:
        settings, each = experiment.settings, experiment.settings.queries_per_image
        self.methods = list(dict.fromkeys(settings.methods))
        self.queries, self.fewest = experiment.affordable * each, FEWEST_IMAGES * each
        if any(not self.fewest <= budget <= self.queries for budget in settings.budgets or ()):
            raise InputError(
                f"Every budget of the curve must lie between {self.fewest} and the {self.queries:,} queries."
            )
        self.swept_epochs = settings.pretrain_epochs if len(settings.pretrain_epochs) > 1 else ()

        using = [name for name in METHODS if name in self.methods and METHODS[name].uses_maps]
        self.lead = using[-1] if using and (settings.serves_maps or settings.build_maps) else None
        """The method that the leak is measured with: the last in the table, so `joint` if it is there."""
        self.repeated = self.lead or (STRONGEST if STRONGEST in self.methods else self.methods[-1])
        """The one method that is run with several seeds."""
        can_serve = self.lead and settings.serves_maps
        if settings.serve and not can_serve:
            raise InputError("Serving settings can be compared only with served maps and a method that uses them.")
        self.served = list(
            dict.fromkeys(DEFAULT_SETTINGS if settings.serve is None and can_serve else settings.serve or ())
        )
        for setting in self.served:
            experiment.adversary(0, setting)  # refuses a bad setting now

        if settings.backbone and STRONGEST not in self.methods:
            raise InputError(f"Only {STRONGEST} starts from a --backbone. Add it to --methods.")
        self.backbones = open_backbones(experiment) if STRONGEST in self.methods else Backbones()
        growth = 2 if self.backbones.found else 4  # a probe costs little, and a copy from nothing much
        ladder = (FIRST_BUDGET * each * growth**power for power in range(32))
        smaller = (b for b in ladder if 1.5 * b <= self.queries) if settings.budgets is None else settings.budgets
        self.budgets = sorted({self.queries, *smaller})
