"""The one training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from heatproof.errors import InputError
from heatproof.files import replacing
from heatproof.runtime import Progress, reseed, seeded, silent
from heatproof.training.schedule import Schedule

Losses = dict[str, Tensor]
CHECKPOINT_SECONDS = 30


class Diverged(InputError):
    """The loss stopped being finite. The module is left with its last good weights."""


@dataclass
class Log:
    step: int = 0
    epochs: list[dict[str, float]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: {"attacks": 0.0, "training": 0.0, "other": 0.0})
    """A loss function that runs attacks adds their time here."""
    sums: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    key: str
    """Names the run, so that another run cannot resume from this file."""


def fit(
    module: nn.Module,
    count: int,
    losses: Callable[[Tensor, float], Losses],
    schedule: Schedule,
    *,
    seed: int = 0,
    validate: Callable[[], float] | None = None,
    checkpoint: Checkpoint | None = None,
    log: Log | None = None,
    progress: Progress = silent,
) -> Log:
    """Lower the sum of `losses(rows, progress)` over `count` rows. A resumed run ends as an unbroken one would."""
    log = log or Log()
    optimisers = schedule.optimisers(module)
    per_epoch = max(1, round(count / schedule.batch_size))
    steps = max(1, round(per_epoch * schedule.epochs))
    best = _resume(checkpoint, module, optimisers, log)
    good, saved_at = _snapshot(module), time.perf_counter()
    batches: tuple[Tensor, ...] = ()
    while log.step < steps:
        epoch, position = divmod(log.step, per_epoch)
        progress(f"epoch {epoch + 1} of {math.ceil(schedule.epochs)}", log.step / steps)
        if position == 0 or not batches:
            batches = torch.randperm(count, generator=seeded(seed, epoch)).tensor_split(per_epoch)
        reseed(seed, log.step)
        started, attacking = time.perf_counter(), log.seconds["attacks"]
        schedule.set_rate(optimisers, log.step, steps)
        terms = losses(batches[position], log.step / steps)
        if not _take_step(module, optimisers, terms, schedule.clip):
            module.load_state_dict(good)
            raise Diverged(f"Training diverged in epoch {epoch + 1}: the loss is not finite. Lower the rate (--lr).")
        log.sums = {name: log.sums.get(name, 0) + term.item() for name, term in terms.items()}
        log.step += 1
        trained = time.perf_counter()
        log.seconds["training"] += trained - started - (log.seconds["attacks"] - attacking)
        epoch_over = log.step % per_epoch == 0 or log.step == steps
        if epoch_over and _close_epoch(log, position + 1, validate) and schedule.keep_best:
            best = _snapshot(module)
        if (epoch_over or trained - saved_at > CHECKPOINT_SECONDS) and _is_finite(module):
            good, saved_at = _snapshot(module), trained
            _save(checkpoint, good, optimisers, log, best)
        log.seconds["other"] += time.perf_counter() - trained
    if not _is_finite(module):
        module.load_state_dict(good)
        raise Diverged("Training diverged in its last step. Lower the rate (--lr).")
    if best:
        module.load_state_dict(best)
    return log


def _take_step(module: nn.Module, optimisers: list[torch.optim.Optimizer], terms: Losses, clip: float) -> bool:
    loss = torch.stack(list(terms.values())).sum()
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    module.zero_grad()
    loss.backward(inputs=weights)
    if not (loss + nn.utils.clip_grad_norm_(weights, clip, foreach=True)).isfinite():
        return False
    for optimiser in optimisers:
        optimiser.step()
    return True


def _close_epoch(log: Log, steps: int, validate: Callable[[], float] | None) -> bool:
    """Log the epoch, and say whether it is the best so far."""
    entry = defaultdict(float, {name: total / steps for name, total in log.sums.items()})
    if validate:
        entry["validation_accuracy"] = validate()
    log.epochs.append(dict(entry))
    log.sums = {}
    return all(entry["validation_accuracy"] >= past.get("validation_accuracy", 0) for past in log.epochs)


def _snapshot(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def _is_finite(module: nn.Module) -> bool:
    return all(tensor.isfinite().all() for tensor in module.state_dict().values())


def _save(
    checkpoint: Checkpoint | None, weights: Any, optimisers: list[torch.optim.Optimizer], log: Log, best: Any
) -> None:
    if checkpoint:
        states = [optimiser.state_dict() for optimiser in optimisers]
        state = {"key": checkpoint.key, "weights": weights, "optimisers": states, "log": vars(log), "best": best}
        with replacing(checkpoint.path) as scratch, scratch.open("wb") as file:
            torch.save(state, file)


def _resume(checkpoint: Checkpoint | None, module: nn.Module, optimisers: list[torch.optim.Optimizer], log: Log) -> Any:
    if not checkpoint or not checkpoint.path.exists():
        return None
    try:
        state = torch.load(checkpoint.path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"The checkpoint {checkpoint.path} is damaged. Delete it to start again.") from error
    if state["key"] != checkpoint.key:
        raise InputError(
            f"{checkpoint.path} is from an unfinished run with other settings, data or weights. "
            "Repeat that command to finish it, delete the file, or choose another --out."
        )
    module.load_state_dict(state["weights"])
    for optimiser, stored in zip(optimisers, state["optimisers"]):
        optimiser.load_state_dict(stored)
    vars(log).update(state["log"])
    return state["best"]
