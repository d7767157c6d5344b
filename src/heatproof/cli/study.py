from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from heatproof.cli.options import Subject, with_settings
from heatproof.settings.study import Study, StudySettings


@with_settings
def study(
    subject: Subject,
    settings: StudySettings,
    source: Annotated[str, Argument(metavar="STUDY", help="A .toml file, or a preset from `heatproof names`.")],
    test_data: Annotated[str | None, Option(help="Needed unless --data is a standard set.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the jobs and estimate their time.")] = False,
    out: Annotated[Path | None, Option(help="The study's folder. By default runs/NAME. A rerun adds to it.")] = None,
) -> None:
    """Run a set of experiments. The same command computes only what is missing or changed."""
    from heatproof.cli.terminal import conclude, progress_bar
    from heatproof.studies.run import study
    from heatproof.studies.spec import preset_names, read_study

    own = None
    if any(subject.files):
        subject.require_both()
        own = {"model": subject.model or "example", "weights": subject.weights}
        own |= {"data": subject.data or "example", "test_data": test_data} | subject.overrides()
    scale = settings.scale or ("small" if source in preset_names() else None)
    spec = read_study(source, scale, own)
    out = out or Path("runs", "-".join(filter(None, (Path(spec.name).name, scale))))
    if dry_run:
        return _list_jobs(spec, out, settings.device or "auto", settings.threads)
    with progress_bar() as progress:
        results = study(spec, out, progress=progress, **settings.given() | {"scale": scale}).results
    for failure in results.failures:
        typer.echo(f"Failed: {failure.job}: {failure.error}", err=True)
    conclude(results, out)
    if results.failures:
        raise typer.Exit(2)


def _list_jobs(spec: Study, out: Path, device: str, threads: int) -> None:
    import torch

    from heatproof.studies.estimate import estimate_seconds
    from heatproof.studies.keys import expand
    from heatproof.studies.store import JobStore

    jobs, store = list({job.key: job for job in expand(spec)}.values()), JobStore(out)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    left = [0 if store.has(job.key) else seconds for job, seconds in zip(jobs, estimate_seconds(jobs, device))]
    torch.set_num_threads(before)
    for job, seconds in zip(jobs, left):
        print(f"{timedelta(seconds=round(seconds)) if seconds else 'done'!s:>18}  {job}")
    total = timedelta(seconds=round(sum(left)))
    print(f"{len(jobs)} jobs, {sum(map(bool, left))} to run: roughly {total} for one worker.")
