from pathlib import Path
from typing import Annotated, Any

from typer import Option

from heatproof.cli import options as o
from heatproof.errors import InputError, choose

EXAMPLE_QUERIES = 400
ADVERSARIES = {"disjoint": "test", "subset": "train", "equal": "train"}


@o.with_subject
def leak(
    subject: o.Subject,
    limit: o.Limit = None,
    victim: Annotated[str | None, Option(help="file.py:function that wraps your service, in place of --model.")] = None,
    queries: Annotated[int | None, Option(help="The adversary's budget. By default up to 8,000.")] = None,
    methods: Annotated[str, Option(help="Some of `heatproof names`, as a,b.")] = "joint",
    explainer: Annotated[str, Option(help="What is served: an explainer, or none.")] = "gradcam",
    explainer_samples: Annotated[int | None, Option(help="Passes per map, for explainers that sample.")] = None,
    scores: Annotated[bool, Option("--scores", help="Serve the scores, not only the label.")] = False,
    poison_scores: Annotated[
        bool, Option("--poison-scores", help="Serve perturbed scores that keep the label.")
    ] = False,
    build_maps: Annotated[str | None, Option(help="Serve only scores; the adversary makes rise or lime maps.")] = None,
    map_queries: Annotated[int, Option(help="Queries that each such map costs.")] = 10,
    serve: Annotated[str | None, Option(help="Settings to compare, as coarse:4,top:0.1,fgsm; or none.")] = None,
    budgets: Annotated[
        str | None, Option(help="Smaller budgets for the curve, or none. By default 1/2 and 1/4.")
    ] = None,
    eval_data: Annotated[str | None, Option(help="Images to compare on. By default, a fifth of --data.")] = None,
    adversary: Annotated[str, Option(help="A standard set's training images: disjoint, subset or equal.")] = "disjoint",
    seeds: Annotated[int, Option(help="How often the leak is measured.")] = 3,
    epochs: o.Epochs = None,
    pretrain_epochs: Annotated[str, Option(help="For set, det and let. Several values make a sweep.")] = "3",
    answers: Annotated[
        Path | None, Option(help="An earlier run folder, whose answers are reused and added to.")
    ] = None,
    out: o.Out = None,
    overwrite: o.Overwrite = False,
    fail_if: o.FailIf = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
) -> None:
    """Does serving the map help someone copy the model? The same command resumes a killed run."""
    import shutil
    from contextlib import closing

    from heatproof.cli.terminal import conclude, progress_bar, show_table
    from heatproof.extraction.leak import ANSWERS_FILE, leak
    from heatproof.extraction.record import FIGURE_PATHS
    from heatproof.report.tables import method_table, serving_table
    from heatproof.results.gate import parse_conditions
    from heatproof.runs.folder import staged, workdir, write_files
    from heatproof.systems.answers import Store

    gate = parse_conditions(
        fail_if or (), FIGURE_PATHS + [f"methods.{name.strip()}.agreement" for name in methods.split(",")]
    )
    out = o.out_folder(out, "leak")
    with staged(out, "leak", overwrite, (*subject.files, eval_data)) as folder, progress_bar() as progress:
        target, source = (_service(victim, subject), str(subject.data)) if victim else subject.load()
        size = subject.overrides()["size"] if victim else None
        images, evaluation = _images(source, eval_data, adversary, limit, seed, size)
        if queries is None and (adversary == "equal" or not (subject.data or limit)):
            queries = (len(images) if adversary == "equal" else EXAMPLE_QUERIES) * (map_queries if build_maps else 1)
        kept = answers or workdir(folder)
        if answers and not answers.is_dir():
            raise InputError(f"--answers {answers} does not exist. Give an earlier run folder, or an empty folder.")
        if (out / ANSWERS_FILE).exists():  # a replaced run's answers were paid for too
            with closing(Store(kept / ANSWERS_FILE)) as store:
                store.absorb(out / ANSWERS_FILE)
        record = leak(
            target,
            images,
            queries,
            methods,
            evaluation=evaluation,
            explainer=explainer,
            explainer_samples=explainer_samples,
            scores=scores,
            poison_scores=poison_scores,
            build_maps=build_maps,
            map_queries=map_queries,
            serve=_listed(serve),
            budgets=None if budgets is None else [int(o.number("--budgets", each)) for each in _listed(budgets) or ()],
            seeds=seeds,
            epochs=epochs,
            pretrain_epochs=o.numbers("--pretrain-epochs", pretrain_epochs),
            seed=seed,
            device=device,
            answers=kept,
            progress=progress,
        )
        write_files(record, folder)
        shutil.copyfile(kept / ANSWERS_FILE, folder / ANSWERS_FILE)
    results = record.to_dict()
    print(f"The victim was asked about {results['run']['new_queries']:,} images; other answers were already stored.")
    if results["serving"]:
        show_table(serving_table(results))
    conclude(results, out, method_table(results), gate)


def _listed(text: str | None) -> list[str] | None:
    return None if text is None else [] if text == "none" else [part.strip() for part in text.split(",")]


def _service(victim: str, subject: o.Subject) -> Any:
    from heatproof.runtime.plugins import import_object

    if subject.model or not subject.data:
        raise InputError("--victim takes the place of --model, and needs --data.")
    return import_object(victim)


def _images(source: str, eval_data: str | None, adversary: str, limit: int | None, seed: int, size: Any) -> Any:
    from dataclasses import replace

    from heatproof.data.sources import has_splits, open_data

    split = choose("adversary", adversary, ADVERSARIES)
    if split == "train" and not (eval_data or has_splits(source)):
        raise InputError(f"For --adversary {adversary}, give the victim's training images as --data, and --eval-data.")
    images = open_data(source, split=split).sample(limit, seed)
    if size:
        images = replace(images, preprocessing=replace(images.preprocessing, size=size))
    return images, eval_data or (source if split == "train" else None)
