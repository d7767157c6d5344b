from pathlib import Path
from typing import Annotated

from typer import Option

from heatproof.cli.options import FailIf, Output, Subject, with_settings
from heatproof.errors import InputError
from heatproof.settings.leak import LeakSettings

EXAMPLE_QUERIES = 400


@with_settings
def leak(
    subject: Subject,
    settings: LeakSettings,
    output: Output,
    victim: Annotated[str | None, Option(help="file.py:function that wraps your service, in place of --model.")] = None,
    answers: Annotated[Path | None, Option(help="An earlier run folder, to reuse and add to its answers.")] = None,
    fail_if: FailIf = None,
) -> None:
    """Does serving the map help someone copy the model? The same command resumes a killed run."""
    import shutil
    from contextlib import closing

    from heatproof.cli.terminal import conclude, progress_bar, show_table, with_command
    from heatproof.extraction.leak import ANSWERS_FILE, leak
    from heatproof.report.tables import curve_table, method_table, price_table, serving_table
    from heatproof.results.gate import parse_conditions
    from heatproof.results.leak import figure_ranges
    from heatproof.runs.folder import staged, workdir, write_files
    from heatproof.runtime.plugins import import_object
    from heatproof.systems.answers import Store

    if victim and (subject.model or not subject.data):
        raise InputError("--victim takes the place of --model, and needs --data.")
    if answers and not answers.is_dir():
        raise InputError(f"--answers {answers} does not exist. Give an earlier run folder, or an empty folder.")
    gate, out = parse_conditions(fail_if or (), figure_ranges(settings.methods)), output.folder("leak")
    options = settings.given()
    if not (subject.data or settings.limit or settings.adversary == "equal"):
        options.setdefault("queries", EXAMPLE_QUERIES * settings.queries_per_image)
    inputs = *subject.files, settings.evaluation
    with staged(out, "leak", output.overwrite, inputs) as folder, progress_bar() as progress:
        model, data = (import_object(victim), subject.data) if victim else subject.load()
        kept = answers or workdir(folder)
        if (out / ANSWERS_FILE).exists():  # a replaced run's answers were paid for too
            with closing(Store(kept / ANSWERS_FILE)) as store:
                store.absorb(out / ANSWERS_FILE)
        record = leak(model, data, answers=kept, size=subject.size if victim else None, progress=progress, **options)
        write_files(with_command(record), folder)
        shutil.copyfile(kept / ANSWERS_FILE, folder / ANSWERS_FILE)
    results = record.results
    print(f"The victim gave {dict(results.run)['new_queries']:,} new answers, counting those for evaluation.")
    if results.serving:
        show_table(serving_table(results), "What to serve instead")
    if results.leak.method:
        show_table(curve_table(results), "The gain from maps at each budget")
    show_table(price_table(results), "What a copy costs")
    show_table(method_table(results), "Agreement with the victim")
    conclude(results, out, gate=gate)
