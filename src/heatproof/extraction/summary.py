"""A leak run's trials, as figures, checks, samples and pictures."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from heatproof.data.pixels import map_thumbnails, thumbnails
from heatproof.explainers.base import to_maps
from heatproof.extraction.adversary import LARGEST_SIDE, QUERY_BATCH, shrunk
from heatproof.extraction.checks import leak_checks
from heatproof.extraction.copies import GALLERY_IMAGES, Fitted
from heatproof.extraction.curve import Point, largest_gain, until_decided
from heatproof.extraction.design import Design
from heatproof.extraction.experiment import Experiment
from heatproof.extraction.methods import METHODS, PRETRAINED
from heatproof.extraction.prices import prices, queries_saved
from heatproof.extraction.statistics import agreement_interval, gain_interval
from heatproof.extraction.trials import ARMS, Arm, Trials
from heatproof.extraction.verdict import recommend, verdict
from heatproof.metrics.faithfulness import deletion_faithfulness
from heatproof.metrics.maps import pcc
from heatproof.results.leak import STRONGEST, Gain, LeakResults, LeakTested, MethodFigures, Planted, Served
from heatproof.results.record import Figures, Record

COMPARED_MAPS = 256
AGREEMENTS = dict(zip(ARMS, ("agreement", "shuffled_agreement", "no_map_agreement")))


@dataclass(frozen=True)
class Summary:
    experiment: Experiment
    design: Design
    trials: Trials

    def record(self) -> Record[LeakResults]:
        design, test_set = self.design, self.experiment.test_set
        curves = {name: self._curve(name) for name in design.methods}
        methods = {name: self._method(curve) for name, curve in curves.items()}
        main, figures = curves[design.repeated], methods[design.repeated].curve
        leak = self._leak(main, figures) if design.lead else Gain(**Gain().model_dump())
        may_clear = design.lead == STRONGEST and self.experiment.settings.seeds > 1 and leak["interval"][0] <= 0
        planted = self._positive_control(main) if may_clear else None
        serving = [self._served(main, setting) for setting in (None, *design.served) if design.served]
        results = LeakResults(
            kind="leak",
            settings=self._describe(),
            checks=leak_checks(self.experiment, design, max(each.agreement for each in methods.values()), planted),
            methods=methods,
            leak=leak,
            positive_control=planted,
            prices=prices(figures, bool(design.lead)),
            copies=self._copies(curves[STRONGEST][-1]) if STRONGEST in curves else {},
            serving=serving,
            recommendation=recommend(serving),
            pca=self._principal_components(),
        )
        results.verdict = verdict(results)
        firsts = {name: self.trials.fitted(curve[-1].runs()[0]) for name, curve in curves.items()}
        names, labels = [test_set.name(row) for row in range(len(test_set))], self.experiment.labelled_test_set[1]
        tables = [
            pd.DataFrame({"image": names, "method": name, "victim": labels, "substitute": each.predictions})
            for name, each in firsts.items()
        ]
        samples = pd.concat(tables, ignore_index=True).assign(agrees=lambda rows: rows.victim == rows.substitute)
        return Record(results, samples, self._pictures(firsts[design.repeated]))

    def _curve(self, method: str) -> list[Point]:
        design, settings, points = self.design, self.experiment.settings, []
        seeds = range(settings.seed, settings.seed + (settings.seeds if method == design.repeated else 1))
        for queries in design.budgets:
            points.append(Point(self.trials, method, self.trials.copies(method)[0], queries, seeds).strongest())
            self._agreements(points[-1])  # now, while the arms can share their work
            self.trials.done += 0.8 * queries / sum(design.budgets) / len(design.methods)
        return until_decided(points, settings) if method == design.lead else points

    def _arms(self, point: Point) -> tuple[Arm, ...]:
        if point.method == self.design.lead:
            return ARMS
        compared = self.design.lead and METHODS[point.method].uses_maps and point.queries == self.design.queries
        return ARMS[:2] if compared else ARMS[:1]

    def _agreements(self, point: Point) -> Figures:
        """A thief without maps would choose its own copy, which need not be the one that is best with them."""
        arms = self._arms(point)
        agrees = {arm: point.agrees_without_maps() if arm == "none" else point.agrees(arm) for arm in arms}
        own = {"queries": point.queries, "seeds": len(point.seeds), "copy_name": point.copy.name}
        if point.method != self.design.lead:
            return _figures(agrees, **own)
        gain = point.gain(comparisons=len(self.design.budgets))
        figures = _figures(agrees, **own, gain=gain.gain)
        figures.intervals["gain"] = gain["interval"]
        return figures

    def _method(self, points: list[Point]) -> MethodFigures:
        curve, first = [self._agreements(point) for point in points], points[-1].runs()[0]
        swept = [
            {"epochs": epochs, "agreement": float(self.trials.agrees(replace(first, pretrain_epochs=epochs)).mean())}
            for epochs in (self.design.swept_epochs if first.method in PRETRAINED else ())
        ]
        return MethodFigures.model_validate(dict(curve[-1]) | {"curve": curve, "pretraining": swept})

    def _copies(self, chosen: Point) -> dict[str, Figures]:
        def figures(point: Point) -> Figures:
            lost = point.copy.challenger and point != chosen
            point, arms = (point.with_seeds(1), ARMS[:1]) if lost else (point, self._arms(point))
            held_out = point.held_out()[~np.isnan(point.held_out())]
            agrees = {arm: point.agrees(arm) for arm in arms}
            return _figures(agrees, held_out=float(held_out.mean()) if len(held_out) else None, seeds=len(point.seeds))

        return {point.copy.name: figures(point) for point in chosen.rivals()}

    def _leak(self, points: list[Point], curve: list[Figures]) -> Gain:
        leak = largest_gain(points)
        if len(curve) > 1:
            last = points[-1].gain()
            low, high = (queries_saved(curve, last["agreement"] - gain) for gain in last["interval"])
            leak.queries_saved = queries_saved(curve, last["control_agreement"])
            leak.intervals["queries_saved"] = low, high
        return leak

    def _positive_control(self, points: list[Point]) -> Planted:
        """The same test, with the maps of the full budget's copy served to copies that have fewer queries."""
        teacher = self.trials.teacher(points[0].method)
        smaller = points[:-1] or [replace(points[0], queries=max(self.design.fewest, self.design.queries // 4))]
        pupils = [replace(point, copy=teacher.copy).with_seeds(self.experiment.settings.seeds) for point in smaller]
        gain = largest_gain(until_decided(pupils, self.experiment.settings, "planted"), "planted")
        size = float(self.trials.agrees(teacher).mean()) - gain["control_agreement"]
        found = gain["interval"][0] > 0 and size > 0 and gain["queries"] < teacher.queries
        return Planted(**gain.model_dump(exclude={"queries_saved"}), size=size, found=found)

    def _served(self, points: list[Point], setting: str | None) -> Served:
        """At the budget where the maps give most, among those that are cheap to train at."""
        experiment, closeness, faithfulness = self.experiment, [], []
        cheap = [point for point in points if not point.copy.trained or 3 * point.queries <= self.design.queries]
        raw = max(cheap or points[:1], key=lambda point: point.gain()["interval"][0])
        point, serve = raw.strongest("real", setting), experiment.adversary(0, setting).serve
        for _, images in experiment.pool.subset(self._compared_rows()).batches(QUERY_BATCH):
            answers, served = experiment.victim.answer(images), serve(images).maps
            assert answers.maps is not None and served is not None
            closeness.append(pcc(served, answers.maps))
            if experiment.model:  # a service would have to be paid for the deletions
                parts = (part.to(experiment.device) for part in (images, served, answers.labels))
                faithfulness.append(deletion_faithfulness(experiment.model, *parts))
        return Served(
            setting=setting or "raw",
            reduction_interval=gain_interval(raw.agrees(), point.agrees("real", setting)),
            closeness=torch.cat(closeness).mean().item(),
            faithfulness=torch.cat(faithfulness).mean().item() if faithfulness else None,
            **point.gain("real", setting).model_dump(exclude={"queries_saved"}),
        )

    def _compared_rows(self) -> torch.Tensor:
        """Images whose answers were bought anyway. Fewer large ones, which say more each and cost more."""
        large = max(self.experiment.pool.read(slice(1)).shape[2:]) > LARGEST_SIDE
        return self.trials.rows(self.design.repeated)[: COMPARED_MAPS // (8 if large else 1)]

    def _principal_components(self) -> dict[str, list[list[float]]]:
        """Figures 12 and 13: the maps that the adversary ends up with, in their two main directions."""
        experiment, rows = self.experiment, self._compared_rows()
        if not (experiment.explainer or experiment.settings.build_maps):
            return {}
        budget = len(rows) * experiment.settings.queries_per_image
        groups = {s or "raw": experiment.adversary(budget, s).buy(rows).maps for s in (None, *self.design.served)}
        flat = {name: maps.flatten(1) for name, maps in groups.items() if maps is not None}
        centre = flat["raw"].mean(0)
        axes = torch.linalg.svd(flat["raw"] - centre, full_matrices=False).Vh[:2]
        return {name: (axes @ (maps - centre).T).double().round(decimals=2).tolist() for name, maps in flat.items()}

    def _describe(self) -> LeakTested:
        experiment, settings, function = self.experiment, self.experiment.settings, self.experiment.victim.function
        explainer = experiment.explainer and (experiment.explainer.name if experiment.model else "the service's")
        served = "perturbed scores" if settings.poison_scores else "scores" if settings.serves_scores else "labels"
        if settings.build_maps:
            served += f" and {settings.build_maps} maps of its own, from {settings.map_queries} queries each"
        backbones = [backbone.name for backbone in self.design.backbones.found]
        service = {"model": getattr(function, "__qualname__", type(function).__name__), "data": experiment.pool.source}
        subject = experiment.inputs.describe() if experiment.inputs else service
        return LeakTested.model_validate(
            {key: value for key, value in subject.items() if key not in ("labels", "images")}
            | settings.model_dump(include={"adversary", "seeds", "seed", "epochs", "min_gain"})
            | {
                "served": f"{served} and {explainer} maps" if explainer else served,
                "explainer": explainer,
                "explainer_options": experiment.explainer and experiment.explainer.options,
                "queries": self.design.queries,
                "data_hash": experiment.pool.fingerprint()[:12],
                "query_images": experiment.affordable,
                "unlabelled_images": len(experiment.pool) - experiment.affordable if backbones else 0,
                "backbone": ",".join(backbones) or "none",
                "max_seeds": settings.seed_limit,
                "evaluation_images": len(experiment.test_set),
                "methods": self.design.methods,
                "pretrain_epochs": settings.pretrain_epochs[0],
            }
        )

    def _pictures(self, shown: Fitted) -> dict[str, np.ndarray]:
        experiment, images = self.experiment, self.experiment.test_set.read(slice(GALLERY_IMAGES))
        small = shrunk(images)
        arrays = {"images": thumbnails(small), "substitute.maps": map_thumbnails(to_maps(shown.maps, small.shape[2:]))}
        if experiment.explainer and (served := experiment.victim.answer(images).maps) is not None:
            arrays["victim.maps"] = map_thumbnails(F.adaptive_avg_pool2d(served, (small.shape[2], small.shape[3])))
        for name, numbers in (
            ("victim", experiment.labelled_test_set[1].numpy()),
            ("substitute", shown.predictions.numpy()),
        ):
            named = np.array(experiment.inputs.classes)[numbers] if experiment.inputs else numbers.astype(str)
            arrays[f"{name}.predictions"] = named[:GALLERY_IMAGES]
        return arrays


def _figures(agrees: dict[Arm, np.ndarray], **others: object) -> Figures:
    means = dict.fromkeys(AGREEMENTS.values()) | {AGREEMENTS[arm]: float(each.mean()) for arm, each in agrees.items()}
    intervals = {AGREEMENTS[arm]: agreement_interval(each) for arm, each in agrees.items()}
    return Figures.of(**others, **means, intervals=intervals)
