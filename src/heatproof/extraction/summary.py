"""A leak run's trials, as figures, checks, samples and pictures."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from heatproof.data.pixels import thumbnails
from heatproof.extraction.adversary import QUERY_BATCH, shrunk
from heatproof.extraction.countermeasures import map_treatment
from heatproof.extraction.experiment import Experiment
from heatproof.extraction.trials import ARMS, Design, Trial, TrialResult
from heatproof.extraction.verdict import recommend, verdict
from heatproof.metrics.faithfulness import deletion_faithfulness
from heatproof.metrics.intervals import Interval, student, wilson
from heatproof.metrics.maps import is_blank, pcc
from heatproof.results.leak import Gain, LeakResults, LeakTested, MethodFigures, Served
from heatproof.results.record import Check, Figures, Record, check

GALLERY_IMAGES, COMPARED_MAPS = 8, 256
AGREEMENTS = dict(zip(ARMS, ("agreement", "shuffled_agreement", "no_map_agreement")))


def agreement_interval(agrees: np.ndarray) -> Interval:
    """From seeds × images. The doubt from both is added, which errs on the wide side."""
    mean, seeds = float(agrees.mean()), _half_width(agrees.mean(1))
    low, high = (math.hypot(end - mean, seeds) for end in wilson(mean, agrees.shape[1]))
    return max(0.0, mean - low), min(1.0, mean + high)


def gain_interval(first: np.ndarray, second: np.ndarray) -> Interval:
    """The same for a difference, paired by seed and by image."""
    gains = first.astype(float) - second
    half = math.hypot(_half_width(gains.mean(0)), _half_width(gains.mean(1)))
    half = max(half, 3 / gains.shape[1])  # copies that never differed still leave the rule of three
    return max(-1.0, gains.mean() - half), min(1.0, gains.mean() + half)


def _half_width(values: np.ndarray) -> float:
    low, high = student(values) or (0, 0)
    return (high - low) / 2


def queries_saved(curve: list[Figures], control_agreement: float) -> int:
    """How many fewer queries reach the control's agreement, read off the curve; at most down to its first point."""
    reached = np.maximum.accumulate([point["agreement"] for point in curve])
    needed = np.exp(np.interp(control_agreement, reached, np.log([point["queries"] for point in curve])))
    return curve[-1]["queries"] - round(needed)


@dataclass(frozen=True)
class Summary:
    experiment: Experiment
    design: Design
    found: dict[Trial, TrialResult]

    def record(self) -> Record[LeakResults]:
        design, test_set = self.design, self.experiment.test_set
        methods = {name: self._method(name) for name in design.methods}
        serving = [self._served(setting) for setting in (None, *design.served) if design.served]
        results = LeakResults(
            kind="leak",
            settings=self._describe(),
            checks=self._checks(max(figures.agreement for figures in methods.values())),
            methods=methods,
            leak=self._leak(methods[design.lead].curve) if design.lead else Gain(**Gain().model_dump()),
            serving=serving,
            recommendation=recommend(serving),
            pca=self._principal_components(),
        )
        results.verdict = verdict(results)
        firsts = {name: self.found[design.repeats(name, design.queries)[0]] for name in design.methods}
        names, labels = (
            [test_set.name(row) for row in range(len(test_set))],
            self.experiment.labelled_test_set[1].numpy(),
        )
        columns = ["image", "method", "victim", "substitute", "agrees"]
        tables = [
            dict(zip(columns, (names, name, labels, each.predictions, each.agrees))) for name, each in firsts.items()
        ]
        samples = pd.concat(map(pd.DataFrame, tables), ignore_index=True)
        return Record(results, samples, self._pictures(firsts[design.lead or design.methods[-1]]))

    def _agrees(self, trials: list[Trial]) -> np.ndarray:
        return np.array([self.found[trial].agrees for trial in trials])

    def _agreements(self, method: str, queries: int) -> Figures:
        arms = self.design.arms(method, queries)
        agrees = {AGREEMENTS[arm]: self._agrees(self.design.repeats(method, queries, arm)) for arm in arms}
        means = dict.fromkeys(AGREEMENTS.values()) | {name: float(each.mean()) for name, each in agrees.items()}
        intervals = {name: agreement_interval(each) for name, each in agrees.items()}
        return Figures.model_validate({"queries": queries, **means, "intervals": intervals})

    def _method(self, method: str) -> MethodFigures:
        design = self.design
        curve = [self._agreements(method, queries) for queries in design.budgets]
        swept = [
            {"epochs": t.pretrain_epochs, "agreement": float(self._agrees([t]).mean())} for t in design.sweep(method)
        ]
        trials = design.repeats(method, design.queries)
        own = {"queries": self.found[trials[0]].queries, "seeds": len(trials), "curve": curve, "pretraining": swept}
        return MethodFigures.model_validate(dict(curve[-1]) | own)

    def _gain(self, queries: int, setting: str | None = None) -> Gain:
        design, lead = self.design, str(self.design.lead)
        controls = {arm: self._agrees(design.repeats(lead, queries, arm)) for arm in ARMS[1:]}
        arm, control = max(controls.items(), key=lambda each: each[1].mean())
        real = self._agrees(design.repeats(lead, queries, "real", setting))
        return Gain(
            method=lead,
            gain=(real.astype(float) - control).mean(),
            interval=gain_interval(real, control),
            agreement=real.mean(),
            control=arm,
            control_agreement=control.mean(),
            queries_saved=None,
            intervals={"agreement": agreement_interval(real), "control_agreement": agreement_interval(control)},
        )

    def _leak(self, curve: list[Figures]) -> Gain:
        leak = self._gain(self.design.queries)
        if len(curve) > 1:
            low, high = (queries_saved(curve, leak["agreement"] - gain) for gain in leak["interval"])
            leak.queries_saved, leak.intervals["queries_saved"] = (
                queries_saved(curve, leak["control_agreement"]),
                (low, high),
            )
        return leak

    def _served(self, setting: str | None) -> Served:
        experiment, queries, lead = self.experiment, self.design.serving_budget, str(self.design.lead)
        closeness, faithfulness = [], []
        for _, images in experiment.pool.subset(slice(COMPARED_MAPS)).batches(QUERY_BATCH):
            raw = experiment.victim.answer(images)
            assert raw.maps is not None
            served = map_treatment(setting, experiment.model, images.shape[1])(raw.maps)
            closeness.append(pcc(served, raw.maps))
            if experiment.model:  # a service would have to be paid for the deletions
                parts = (part.to(experiment.device) for part in (images, served, raw.labels))
                faithfulness.append(deletion_faithfulness(experiment.model, *parts))
        before, after = (self._agrees(self.design.repeats(lead, queries, "real", each)) for each in (None, setting))
        return Served(
            setting=setting or "raw",
            queries=queries,
            reduction_interval=gain_interval(before, after),
            closeness=torch.cat(closeness).mean().item(),
            faithfulness=torch.cat(faithfulness).mean().item() if faithfulness else None,
            **self._gain(queries, setting).model_dump(exclude={"queries_saved"}),
        )

    def _principal_components(self) -> dict[str, list[list[float]]]:
        """Figures 12 and 13: the maps that the adversary ends up with, in their two main directions."""
        count = min(COMPARED_MAPS, len(self.experiment.pool))
        budget = count * self.experiment.settings.queries_per_image
        groups = {s or "raw": self.experiment.adversary(budget, s).buy(count).maps for s in (None, *self.design.served)}
        flat = {name: maps.flatten(1) for name, maps in groups.items() if maps is not None}
        if not flat:
            return {}
        centre = flat["raw"].mean(0)
        axes = torch.linalg.svd(flat["raw"] - centre, full_matrices=False).Vh[:2]
        return {name: (axes @ (maps - centre).T).double().round(decimals=2).tolist() for name, maps in flat.items()}

    def _checks(self, best: float) -> list[Check]:
        """Reasons why a run that found nothing has shown nothing."""
        labels, maps = self.experiment.labelled_test_set[1], self.experiment.first_answers.maps
        commonest = int(labels.bincount().max()) / len(labels)
        return [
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
                maps is None or not self.experiment.explainer or is_blank(maps).float().mean() < 0.5,
                "The served maps are not blank.",
                "Most served maps are blank. Check the explainer and its layer.",
            ),
        ]

    def _describe(self) -> LeakTested:
        experiment, settings, function = self.experiment, self.experiment.settings, self.experiment.victim.function
        explainer = experiment.explainer and (experiment.explainer.name if experiment.model else "the service's")
        served = "perturbed scores" if settings.poison_scores else "scores" if settings.serves_scores else "labels"
        if settings.build_maps:
            served += f" and {settings.build_maps} maps of its own, from {settings.map_queries} queries each"
        service = {"model": getattr(function, "__qualname__", type(function).__name__), "data": experiment.pool.source}
        subject = experiment.inputs.describe() if experiment.inputs else service
        return LeakTested.model_validate(
            {key: value for key, value in subject.items() if key not in ("labels", "images")}
            | settings.model_dump(include={"adversary", "seeds", "seed", "epochs"})
            | {
                "served": f"{served} and {explainer} maps" if explainer else served,
                "explainer": explainer,
                "explainer_options": experiment.explainer and experiment.explainer.options,
                "queries": self.design.queries,
                "query_images": len(experiment.pool),
                "evaluation_images": len(experiment.test_set),
                "methods": self.design.methods,
                "pretrain_epochs": settings.pretrain_epochs[0],
            }
        )

    def _pictures(self, shown: TrialResult) -> dict[str, np.ndarray]:
        experiment, images = self.experiment, self.experiment.test_set.read(slice(GALLERY_IMAGES))
        pictures = {"images": images, "substitute.maps": torch.from_numpy(shown.maps)[:, None]}
        if experiment.explainer and (served := experiment.victim.answer(images).maps) is not None:
            pictures["victim.maps"] = served[:, None]
        arrays = {name: thumbnails(shrunk(each)) for name, each in pictures.items()}
        for name, numbers in (("victim", experiment.labelled_test_set[1].numpy()), ("substitute", shown.predictions)):
            named = np.array(experiment.inputs.classes)[numbers] if experiment.inputs else numbers.astype(str)
            arrays[f"{name}.predictions"] = named[:GALLERY_IMAGES]
        return arrays
