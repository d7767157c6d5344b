from typing import Annotated

from typer import Option

from heatproof.cli import options as o

EXAMPLE_IMAGES = 24


@o.with_subject
def explain(
    subject: o.Subject,
    limit: o.Limit = None,
    explainer: o.Explainer = "gradcam",
    target_class: Annotated[str | None, Option(help="Explain this class, not the prediction.")] = None,
    out: o.Out = None,
    overwrite: o.Overwrite = False,
    seed: o.Seed = 0,
    device: o.Device = "auto",
) -> None:
    """Write heat maps as overlays and as one array."""
    from heatproof.cli.terminal import conclude, progress_bar
    from heatproof.explainers.table import get_explainer
    from heatproof.models.inputs import prepare
    from heatproof.runs.explanations import write_explanations
    from heatproof.runs.folder import staged, write_files
    from heatproof.runtime.state import isolated

    method = get_explainer(explainer)
    if "seed" in method.options:
        method = get_explainer(method, seed=seed)
    out = o.out_folder(out, "explain")
    with (
        staged(out, "explain", overwrite, subject.files) as folder,
        progress_bar() as progress,
        isolated(seed),
    ):
        classifier, source = subject.load()
        limit = EXAMPLE_IMAGES if limit is None and subject.data is None else limit
        inputs = prepare(
            classifier, source, device=device, limit=limit, seed=seed, labelled=False, read_ahead=method.is_slow
        )
        wanted = None if target_class is None else inputs.class_number(target_class)
        record = write_explanations(inputs, method, wanted, folder, progress)
        write_files(record, folder)
    conclude(record.to_dict(), out)
