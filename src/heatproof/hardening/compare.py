"""Harden, then audit the model before and after on images that training never saw."""

from typing import Any

from heatproof.auditing.audit import audit
from heatproof.auditing.verdict import verdict
from heatproof.data.imageset import ImageSet
from heatproof.data.pixels import on_8_bit_grid
from heatproof.errors import InputError
from heatproof.explainers.base import Explainer
from heatproof.explainers.foreign import with_known_sign
from heatproof.explainers.table import get_explainer
from heatproof.hardening.harden import MOST_BUDGET_IMAGES, fine_tune, searches_eps
from heatproof.hardening.outcome import outcome
from heatproof.metrics.intervals import wilson
from heatproof.models.classifier import Classifier
from heatproof.models.inputs import Inputs, Model, prepare
from heatproof.results.audit import AuditResults
from heatproof.results.harden import Before, HardenResults, HeldOut
from heatproof.results.record import Figures, Part, Record
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated
from heatproof.settings.harden import USUAL_EPS, ComparisonSettings, HardenSettings
from heatproof.systems.stand_ins import find_twin
from heatproof.training.classifiers import Trained, prepare_training
from heatproof.training.evaluate import accuracy, with_labels


def harden_and_audit(
    model: Model, data: Any, test_data: Any = None, *, workdir: Any = None, progress: Progress = silent, **options: Any
) -> Trained[HardenResults]:
    """Without `test_data`, up to a fifth of `data` is set aside. `options` include `ComparisonSettings`."""
    own = ComparisonSettings.of({name: options.pop(name) for name in ComparisonSettings.model_fields & options.keys()})
    settings = HardenSettings.of(options)
    with isolated(seed := settings.seed):
        inputs = prepare_training(model, data, None, settings)
        training = inputs.data
        original, explainer = _for_any_weights(get_explainer(settings.explainer), inputs)
        if settings.eps and settings.eps * 255 < 1 - 1e-4 and on_8_bit_grid(inputs.probe).any():
            raise InputError(f"eps is {settings.eps:g}, too small for the audits of 8-bit images. Use 1/255 or more.")
        if test_data is None:
            test, training = training.split(min(own.audit_images, max(1, len(training) // 5)), seed + 1)
        else:
            test = prepare(original, test_data, window=settings.window).data
            _require_apart(training, test, "training", "--test-data")
        if settings.unlabelled is not None:
            further = prepare(original, settings.unlabelled, split="train", labelled=False, window=settings.window).data
            _require_apart(further, test, "unlabelled", "--unlabelled")
        validation, audited = None, test
        if searches_eps(settings) and test_data is not None and len(test) > 1:
            validation, audited = test.split(min(MOST_BUDGET_IMAGES, len(test) // 2), seed)
        audited, test = audited.sample(own.audit_images, seed), with_labels(test, original)
    tuned = fine_tune(original, training, validation=validation, workdir=workdir, progress=progress, **options)
    fitted, eps = tuned.record.results, dict(tuned.record.results.settings)["eps"]
    shared = {name: getattr(settings, name) for name in ("target", "seed", "device")} | {"explainer": explainer}
    shared |= {"eps": eps, "goals": own.audit_goals, "steps": own.audit_steps, "tau": own.tau, "workdir": workdir}
    before = _whole_audit(
        original, audited, progress=lambda goal, done: progress(f"audit before: {goal}", done), **shared
    )
    shared |= {"reference": original, "progress": lambda goal, done: progress(f"audit after: {goal}", done)}
    after = _whole_audit(tuned.model, audited, sweep=[USUAL_EPS] if fitted.budget else [], **shared)
    parts = {
        "kind": "harden",
        "training": fitted.model_dump(exclude={"kind", "run"}, exclude_unset=True),
        "before": {name: getattr(before.results, name) for name in Before.model_fields},
        "test": HeldOut(images=len(test), from_training_data=test_data is None),
        "run": Part(
            **dict(fitted.run, audit_seconds=sum(dict(each.results.run)["seconds"] for each in (before, after)))
        ),
    }
    results = HardenResults.model_validate(dict(after.results) | parts)
    results.verdict = verdict(results)
    with isolated(seed):
        results.before.clean = _over_all(results.before.clean, original, test)
        results.clean = _over_all(results.clean, tuned.model, test)
    results.verdict = outcome(results)
    pictures = after.pictures | {f"before.{name}": picture for name, picture in before.pictures.items()}
    return Trained(tuned.model, Record(results, after.samples, pictures))


def _for_any_weights(explainer: Explainer, inputs: Inputs) -> tuple[Classifier, Explainer]:
    """Another library's object is bound to the original's weights, so its built-in twin takes its place."""
    if explainer.module is None:
        return inputs.model, explainer
    if twin := find_twin(with_known_sign(explainer, inputs.model, inputs.probe), inputs.model, inputs.probe):
        return twin
    raise InputError(
        f"{explainer.name} is built on the original model, and cannot audit the hardened one. Harden without it, then "
        "build it on the result and audit that."
    )


def _whole_audit(*given: Any, **options: Any) -> Record[AuditResults]:
    """Ctrl-C ends the whole comparison, since half of one would mislead."""
    record = audit(*given, **options)
    if record.results.stop:
        raise KeyboardInterrupt
    return record


def _over_all(clean: Figures, model: Classifier, test: ImageSet) -> Figures:
    """The audit's clean figures, with the accuracy of all the test images in place of its sample's."""
    score = accuracy(model, test, model.device)
    intervals = clean.intervals | {"accuracy": wilson(score, len(test))}
    return clean.model_copy(update={"accuracy": score, "audited_accuracy": clean["accuracy"], "intervals": intervals})


def _require_apart(training: ImageSet, test: ImageSet, kind: str, option: str) -> None:
    seen = set(training.digests())
    repeated = [row for row, digest in enumerate(test.digests()) if digest in seen]
    if len(repeated) > 0.01 * len(test):  # public data sets repeat the odd image
        raise InputError(
            f"{len(repeated)} of the test images, such as {test.name(repeated[0])}, are also {kind} images. "
            f"Give separate ones, or leave out {option}."
        )
