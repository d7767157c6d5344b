"""Harden, then audit the model before and after on images that training never saw."""

from dataclasses import replace
from typing import Any

from heatproof.auditing.audit import audit
from heatproof.auditing.verdict import verdict
from heatproof.data.imageset import ImageSet
from heatproof.errors import InputError
from heatproof.hardening.harden import fine_tune
from heatproof.models.inputs import Model, prepare
from heatproof.results.harden import Before, HardenResults
from heatproof.results.record import Part
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated
from heatproof.settings.harden import ComparisonSettings, HardenSettings
from heatproof.training.classifiers import Trained


def harden_and_audit(
    model: Model, data: Any, test_data: Any = None, *, workdir: Any = None, progress: Progress = silent, **options: Any
) -> Trained[HardenResults]:
    """Without `test_data`, up to a fifth of `data` is set aside. `options` include `ComparisonSettings`."""
    own = ComparisonSettings.of({name: options.pop(name) for name in ComparisonSettings.model_fields & options.keys()})
    settings = HardenSettings.of(options)
    shared = {name: getattr(settings, name) for name in ("explainer", "target", "eps", "seed", "device")}
    shared |= {"goals": own.audit_goals, "steps": own.audit_steps, "tau": own.tau}
    with isolated(seed := settings.seed):
        inputs = prepare(model, data, device=settings.device, limit=settings.limit, seed=seed, split="train")
        original, training = inputs.model, inputs.data
        if test_data is None:
            test, training = training.split(min(own.audit_images, max(1, len(training) // 5)), seed + 1)
        else:
            test = prepare(original, test_data, limit=own.audit_images, seed=seed).data
            _require_apart(training, test)
    tuned = fine_tune(original, training, workdir=workdir, progress=progress, **options)
    before = audit(original, test, progress=lambda goal, done: progress(f"audit before: {goal}", done), **shared)
    shared |= {"reference": original, "progress": lambda goal, done: progress(f"audit after: {goal}", done)}
    after = audit(tuned.model, test, **shared)
    fitted, seconds = tuned.record.results, sum(dict(each.results.run)["seconds"] for each in (before, after))
    parts = {
        "kind": "harden",
        "training": fitted.model_dump(include={"settings", "epochs", "limits"}),
        "before": {name: getattr(before.results, name) for name in Before.model_fields},
        "run": Part(**dict(fitted.run, audit_seconds=seconds)),
    }
    results = HardenResults.model_validate(dict(after.results) | parts)
    results.verdict = verdict(results)
    pictures = after.pictures | {f"before.{name}": picture for name, picture in before.pictures.items()}
    return Trained(tuned.model, replace(after, results=results, pictures=pictures))


def _require_apart(training: ImageSet, test: ImageSet) -> None:
    seen = set(training.digests())
    repeated = [row for row, digest in enumerate(test.digests()) if digest in seen]
    if len(repeated) > 0.01 * len(test):  # public data sets repeat the odd image
        raise InputError(
            f"{len(repeated)} of the test images, such as {test.name(repeated[0])}, are also training images. "
            "Give separate ones, or leave out --test-data to have some set aside."
        )
