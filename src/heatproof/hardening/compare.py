"""Harden, then audit the model before and after on images that training never saw."""

from dataclasses import replace
from typing import Any

from heatproof.auditing.audit import audit, goal_names
from heatproof.auditing.verdict import verdict
from heatproof.data.imageset import ImageSet
from heatproof.errors import InputError, require_counts, require_positive
from heatproof.hardening.harden import fine_tune
from heatproof.models.inputs import Model, prepare
from heatproof.results.record import Record
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated
from heatproof.training.classifiers import Trained

SHARED_WITH_AUDIT = ("explainer", "target", "eps", "seed", "device")


def harden_and_audit(
    model: Model,
    data: Any,
    test_data: Any = None,
    *,
    audit_images: int = 200,
    audit_goals: str | None = None,
    audit_steps: int | None = None,
    tau: float | None = None,
    limit: int | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Trained:
    """Without `test_data`, up to a fifth of `data` is set aside for the audits. `options` go to `fine_tune`."""
    require_counts(audit_images=audit_images, audit_steps=audit_steps)
    require_positive(tau=tau)
    shared = {name: options[name] for name in SHARED_WITH_AUDIT if name in options}
    shared |= {"goals": goal_names(audit_goals), "steps": audit_steps, "tau": tau}
    seed = options.get("seed", 0)
    with isolated(seed):
        inputs = prepare(model, data, device=options.get("device"), limit=limit, seed=seed, split="train")
        original, training = inputs.model, inputs.data
        if test_data is None:
            test, training = training.split(min(audit_images, max(1, len(training) // 5)), seed + 1)
        else:
            test = prepare(original, test_data, limit=audit_images, seed=seed).data
            _require_apart(training, test)
    tuned = fine_tune(original, training, progress=progress, **options)
    before = audit(original, test, progress=lambda goal, done: progress(f"audit before: {goal}", done), **shared)
    after = audit(
        tuned.model,
        test,
        reference=original,
        progress=lambda goal, done: progress(f"audit after: {goal}", done),
        **shared,
    )
    return Trained(tuned.model, _combined(tuned.record, before, after))


def _require_apart(training: ImageSet, test: ImageSet) -> None:
    seen = set(training.digests())
    repeated = [row for row, digest in enumerate(test.digests()) if digest in seen]
    if len(repeated) > 0.01 * len(test):  # public data sets repeat the odd image
        raise InputError(
            f"{len(repeated)} of the test images, such as {test.name(repeated[0])}, are also training images. "
            "Give separate ones, or leave out --test-data to have some set aside."
        )


def _combined(training: Record, before: Record, after: Record) -> Record:
    fitted, earlier = training.results, before.results
    results = after.results | {
        "kind": "harden",
        "training": {name: fitted[name] for name in ("settings", "epochs", "limits")},
        "before": {name: earlier[name] for name in ("clean", "goals", "worst_case", "controls", "verdict")},
        "run": fitted["run"] | {"audit_seconds": earlier["run"]["seconds"] + after.results["run"]["seconds"]},
    }
    results["verdict"] = verdict(results)
    pictures = after.pictures | {f"before.{name}": picture for name, picture in before.pictures.items()}
    return replace(after, results=results, pictures=pictures)
