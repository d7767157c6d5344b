from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from heatproof.cli import options as o

EXAMPLE_IMAGES = 256


@o.with_subject
def audit(
    subject: o.Subject,
    limit: o.Limit = None,
    explainer: o.Explainer = "gradcam",
    goals: Annotated[str | None, Option(help="Some of `heatproof names`, as a,b. By default, all eight.")] = None,
    recipe: o.Recipe = "auto",
    eps: o.Eps = "8/255",
    norm: Annotated[str, Option(help="linf, or l2 to make --eps a Euclidean distance.")] = "linf",
    sweep: Annotated[str | None, Option(help="Further values of ε for a curve, as 1/255,2/255,4/255.")] = None,
    steps: Annotated[int | None, Option(help="Steps in a round: 48 for auto, 500 for paper.")] = None,
    target: o.Target = "square",
    tau: o.Tau = None,
    strategy: Annotated[
        str, Option(help="The wrong class to aim at: highest-wrong, random, trivial.")
    ] = "highest-wrong",
    target_class: Annotated[str | None, Option(help="Aim changed predictions at this class.")] = None,
    objective: Annotated[str, Option(help="What untargeted goals move: mse, top-k or mass-centre.")] = "mse",
    reference: Annotated[str | None, Option(help="A model, or a checkpoint of --model, for Fid and Dev.")] = None,
    save_images: Annotated[bool, Option("--save-images", help="Write the attacked images as PNGs.")] = False,
    out: o.Out = None,
    overwrite: o.Overwrite = False,
    fail_if: o.FailIf = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    batch_size: o.BatchSize = None,
    ray: o.Ray = None,
) -> None:
    """Can an invisible change to the image forge the heat map, the prediction, or both?"""
    from heatproof.auditing.audit import audit, goal_names
    from heatproof.auditing.figures import figure_paths
    from heatproof.cli.terminal import conclude, progress_bar
    from heatproof.models.loading import load_like
    from heatproof.report.tables import goal_table
    from heatproof.results.gate import parse_conditions
    from heatproof.runs.folder import staged, write_files

    gate = parse_conditions(fail_if or (), figure_paths(goal_names(goals)))
    out = o.out_folder(out, "audit")
    with (
        staged(out, "audit", overwrite, (*subject.files, reference, target)) as folder,
        progress_bar() as progress,
        _runner(ray, device) as runner,
    ):
        classifier, source = subject.load()
        record = audit(
            classifier,
            source,
            goals=goals,
            explainer=explainer,
            reference=load_like(classifier, reference) if reference else None,
            sweep=o.numbers("--sweep", sweep) if sweep else (),
            limit=EXAMPLE_IMAGES if limit is None and subject.data is None else limit,
            device=device,
            batch_size=batch_size,
            save_images=Path(folder, "images") if save_images else None,
            progress=progress,
            runner=runner,
            recipe=recipe,
            eps=o.number("--eps", eps),
            norm=norm,
            steps=steps,
            target=target,
            tau=tau,
            strategy=strategy,
            target_class=target_class,
            objective=objective,
            seed=seed,
        )
        write_files(record, folder)
    results = record.to_dict()
    conclude(results, out, goal_table(results), gate)


def _runner(ray: str | None, device: str) -> AbstractContextManager[Any]:
    if ray:
        from heatproof.studies.cluster import sharded

        return sharded(ray, device)
    from heatproof.auditing.audit import run_plan

    return nullcontext(run_plan)
