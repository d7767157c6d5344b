import json
from pathlib import Path
from typing import Annotated

from typer import Option

from heatproof.cli.options import Output, Subject, with_settings
from heatproof.errors import InputError
from heatproof.settings.attack import CalibrateSettings
from heatproof.settings.base import InputSettings


@with_settings
def calibrate(
    subject: Subject,
    settings: CalibrateSettings,
    output: Output,
    labels: Annotated[list[Path] | None, Option(help="A filled-in labels.csv. Repeat it for each labeller.")] = None,
) -> None:
    """Find τ for a new target: export maps to be labelled, then read the labels back with --labels."""
    from heatproof.cli.terminal import progress_bar
    from heatproof.models.inputs import prepare
    from heatproof.runs.folder import staged
    from heatproof.runtime.files import write_text
    from heatproof.runtime.state import isolated
    from heatproof.studies.calibration import calibrate, export_maps

    if labels:
        if output.out is None:
            raise InputError("--labels needs --out: the folder that the maps were exported to.")
        text = json.dumps(calibrate(output.out, labels), indent=1)
        write_text(output.out / "calibration.json", text)
        print(text)
        return
    out, seed = output.folder("calibrate"), settings.seed
    with staged(out, "calibrate") as folder, progress_bar() as progress, isolated(seed):
        inputs = prepare(
            *subject.load(), labelled=False, **settings.model_dump(include=set(InputSettings.model_fields))
        )
        export_maps(inputs, settings.target or "square", folder, seed, progress, explainer=settings.explainer)
    print(
        f"Each picture in {out / 'maps'} shows the target and a map. Have each labeller answer yes or no in a copy of "
        f"{out / 'labels.csv'}: is the map close to the target? Then run:\n"
        f"heatproof calibrate --out {out} --labels FIRST.csv --labels SECOND.csv"
    )
