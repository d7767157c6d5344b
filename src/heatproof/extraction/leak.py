"""`heatproof.leak`."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from heatproof.errors import InputError
from heatproof.extraction.design import Design
from heatproof.extraction.experiment import set_up
from heatproof.extraction.summary import Summary
from heatproof.extraction.trials import Trials
from heatproof.results.leak import LeakResults
from heatproof.results.record import Part, Record
from heatproof.runtime.devices import machine_facts
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated
from heatproof.settings.leak import LeakSettings
from heatproof.settings.subject import LoadSettings
from heatproof.systems.answers import Store

ANSWERS_FILE = "answers.sqlite"


def leak(
    model: Any,
    images: Any,
    queries: int | None = None,
    methods: Sequence[str] | str = "joint",
    *,
    answers: str | os.PathLike | None = None,
    size: int | tuple[int, int] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Record[LeakResults]:
    """How much do the served maps help someone copy `model`? `options` are the fields of `LeakSettings`.

    `model` may be a function, as `Service` takes it, and `size` then resizes picture files for it. `answers` is a
    folder in which answers and trained substitutes' results are kept, so that a later call goes on from there.
    """
    started, settings = time.perf_counter(), LeakSettings.of(options | {"queries": queries, "methods": methods})
    if not isinstance(answers, str | os.PathLike | None):
        raise InputError(f"answers must be a string or a path, but is {answers!r}.")
    with isolated(settings.seed), _opened_store(answers) as store:
        experiment = set_up(model, images, LoadSettings.of({"size": size}).size, settings, store)
        design = Design(experiment)
        record = Summary(experiment, design, Trials(experiment, design.backbones, store, progress)).record()
    paid = sum(service.paid for service in {experiment.victim, experiment.labeller})
    facts = {"seconds": time.perf_counter() - started, "new_queries": paid}
    record.results.run = Part(**machine_facts(experiment.device), **facts)
    return record


@contextmanager
def _opened_store(answers: str | os.PathLike | None) -> Iterator[Store]:
    """Without a folder of the user's, answers go to a scratch one, which is kept if the run fails."""
    folder = Path(answers or tempfile.mkdtemp(prefix="heatproof-answers-"))
    try:
        with closing(Store(folder / ANSWERS_FILE)) as store:
            yield store
    except BaseException as error:
        if (folder / ANSWERS_FILE).exists():
            note = f"The answers so far are kept in {folder}" + (
                "." if answers else f"; pass answers={str(folder)!r} to reuse them."
            )
            if isinstance(error, InputError | OSError):
                raise InputError(f"{error} {note}") from error
            error.add_note(note)
        elif not answers:
            shutil.rmtree(folder)
        raise
    if not answers:
        shutil.rmtree(folder)
