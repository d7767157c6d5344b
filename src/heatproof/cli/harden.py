from typing import Annotated

from typer import Option

from heatproof.cli import options as o
from heatproof.errors import InputError


@o.with_subject
def harden(
    subject: o.Subject,
    limit: o.Limit = None,
    defense: Annotated[str, Option(help="One from `heatproof names`, or file.py:name.")] = "anchor",
    recipe: o.Recipe = "auto",
    explainer: o.Explainer = "gradcam",
    eps: o.Eps = "8/255",
    goal: Annotated[str, Option(help="What the x- defenses and rar train against.")] = "dual-untargeted",
    target: o.Target = "square",
    tau: o.Tau = None,
    epochs: o.Epochs = None,
    lr: o.Rate = None,
    attack_steps: Annotated[int | None, Option(help="Steps of the attack in training.")] = None,
    lambdas: Annotated[str | None, Option(help="Loss weights, as fidelity=20,stability=36.")] = None,
    mirror: o.Mirror = None,
    test_data: Annotated[str | None, Option(help="For the audits. By default, some of --data is set aside.")] = None,
    audit_images: Annotated[int, Option(help="How many images the audits use.")] = 200,
    goals: Annotated[str | None, Option(help="The audits' goals. By default, all eight.")] = None,
    steps: Annotated[int | None, Option(help="The audits' steps in a round.")] = None,
    out: o.Out = None,
    overwrite: o.Overwrite = False,
    fail_if: o.FailIf = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    batch_size: o.BatchSize = None,
) -> None:
    """Fine-tune with a defense, then audit before and after. The same command resumes a killed run."""
    from heatproof.auditing.audit import goal_names
    from heatproof.auditing.figures import figure_paths
    from heatproof.cli.terminal import conclude, progress_bar
    from heatproof.data.sources import has_splits
    from heatproof.hardening.compare import harden_and_audit
    from heatproof.models.saving import save
    from heatproof.report.tables import before_and_after
    from heatproof.results.gate import parse_conditions
    from heatproof.runs.folder import staged, workdir, write_files

    gate = parse_conditions(fail_if or (), figure_paths(goal_names(goals)))
    pairs = [part.partition("=") for part in lambdas.split(",")] if lambdas else []
    if not all(value for _, _, value in pairs):
        raise InputError(f"Cannot read --lambdas {lambdas!r}. Write name=value, as in fidelity=20,stability=36.")
    out = o.out_folder(out, "harden")
    with (
        staged(out, "harden", overwrite, (*subject.files, test_data, target)) as folder,
        progress_bar() as progress,
    ):
        classifier, source = subject.load()
        hardened = harden_and_audit(
            classifier,
            source,
            test_data or (source if has_splits(source) else None),
            audit_images=audit_images,
            audit_goals=goals,
            audit_steps=steps,
            tau=tau,
            limit=limit,
            defense=defense,
            recipe=recipe,
            explainer=explainer,
            eps=o.number("--eps", eps),
            goal=goal,
            target=target,
            epochs=epochs,
            lr=lr,
            batch_size=batch_size,
            attack_steps=attack_steps,
            lambdas={name.strip(): o.number("--lambdas", value) for name, _, value in pairs},
            mirror=mirror,
            seed=seed,
            device=device,
            workdir=workdir(folder),
            progress=progress,
        )
        save(hardened.model, folder / "model.safetensors")
        write_files(hardened.record, folder)
    results = hardened.record.to_dict()
    print(f"Model: {out / 'model.safetensors'}")
    conclude(results, out, before_and_after(results), gate)
