from typing import Annotated

from typer import Exit, Option

from heatproof.cli.options import FailIf, Output, Subject, with_settings
from heatproof.errors import InputError
from heatproof.settings.attack import AuditSettings

EXAMPLE_IMAGES = 256
INTERRUPTED = 130
"""The shell's status for Ctrl-C, so that a script does not take a partial audit for a finished one."""


@with_settings
def audit(
    subject: Subject,
    settings: AuditSettings,
    output: Output,
    service: Annotated[
        str | None, Option(help="file.py:function that calls your service, in place of --model.")
    ] = None,
    reference: Annotated[str | None, Option(help="A model, or a checkpoint of --model, for Fid and Dev.")] = None,
    save_images: Annotated[bool, Option("--save-images", help="Write the attacked images as PNGs.")] = False,
    fail_if: FailIf = None,
) -> None:
    """Can an invisible change to the image forge the heat map, the prediction, or both? The same command resumes."""
    from heatproof.auditing.audit import audit
    from heatproof.cli.terminal import conclude, progress_bar, with_command
    from heatproof.models.loading import load_like
    from heatproof.report.tables import comparison_table, goal_table
    from heatproof.results.audit import figure_ranges
    from heatproof.results.gate import parse_conditions
    from heatproof.runs.folder import staged, workdir, write_files
    from heatproof.runtime.plugins import import_object

    if service and (subject.model or reference or not subject.data):
        raise InputError("--service takes the place of --model and --reference, and needs --data.")
    gate, out = parse_conditions(fail_if or (), figure_ranges(settings.goals)), output.folder("audit")
    inputs = *subject.files, reference, settings.target
    with staged(out, "audit", output.overwrite, inputs) as folder, progress_bar() as progress:
        model, data = (import_object(service), subject.data) if service else subject.load()
        options = settings.given() | (subject.overrides() if service else {})
        options.setdefault("limit", None if subject.data else EXAMPLE_IMAGES)
        kept = workdir(folder)
        images = kept / f"images-{settings.key()[:8]}"  # so that an earlier try with other settings adds none
        record = audit(
            model,
            data,
            reference=load_like(model, reference) if reference else None,
            save_images=images if save_images else None,
            workdir=kept,
            gates=fail_if or (),
            progress=progress,
            **options,
        )
        write_files(with_command(record), folder)
        if save_images:
            images.rename(folder / "images")
    conclude(record.results, out, (comparison_table if record.results.compared else goal_table)(record.results), gate)
    if record.results.stop and record.results.stop.reason == "interrupt":
        raise Exit(INTERRUPTED)
