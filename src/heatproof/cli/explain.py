from heatproof.cli.options import Output, Subject, with_settings
from heatproof.settings.attack import ExplainSettings

EXAMPLE_IMAGES = 24


@with_settings
def explain(subject: Subject, settings: ExplainSettings, output: Output) -> None:
    """Write heat maps as overlays and as one array."""
    from heatproof.cli.terminal import conclude, progress_bar
    from heatproof.runs.explanations import write_explanations
    from heatproof.runs.folder import staged, write_files

    out = output.folder("explain")
    settings = settings.model_copy(update={"limit": settings.limit or (None if subject.data else EXAMPLE_IMAGES)})
    with staged(out, "explain", output.overwrite, subject.files) as folder, progress_bar() as progress:
        record = write_explanations(*subject.load(), settings, folder, progress)
        write_files(record, folder)
    conclude(record.results, out)
