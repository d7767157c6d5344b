import json
from pathlib import Path
from typing import Annotated

from typer import Option

from heatproof.cli import options as o
from heatproof.errors import InputError


@o.with_subject
def calibrate(
    subject: o.Subject,
    limit: o.Limit = 120,
    explainer: o.Explainer = "gradcam",
    target: o.Target = "square",
    labels: Annotated[list[Path] | None, Option(help="A filled-in labels.csv. Repeat it for each labeller.")] = None,
    out: o.Out = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
) -> None:
    """Find τ for a new target: export maps to be labelled, then read the labels back with --labels."""
    from heatproof.cli.terminal import progress_bar
    from heatproof.models.inputs import prepare
    from heatproof.results.record import plain
    from heatproof.runs.folder import staged
    from heatproof.runtime.files import write_text
    from heatproof.runtime.state import isolated
    from heatproof.studies.calibration import calibrate, export_maps

    if labels:
        if out is None:
            raise InputError("--labels needs --out: the folder that the maps were exported to.")
        text = json.dumps(plain(calibrate(out, labels)), indent=1)
        write_text(out / "calibration.json", text)
        print(text)
        return
    out = o.out_folder(out, "calibrate")
    with staged(out, "calibrate") as folder, progress_bar() as progress, isolated(seed):
        classifier, source = subject.load()
        inputs = prepare(classifier, source, device=device, limit=limit, seed=seed, labelled=False)
        export_maps(inputs, target, folder, seed, progress, explainer=explainer)
    print(
        f"Each picture in {out / 'maps'} shows the target and a map. Have each labeller answer yes or no in a copy of "
        f"{out / 'labels.csv'}: is the map close to the target? Then run:\n"
        f"heatproof calibrate --out {out} --labels FIRST.csv --labels SECOND.csv"
    )
