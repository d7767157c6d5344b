"""The one training loop."""

import io
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from heatproof.errors import InputError
from heatproof.runtime.devices import send
from heatproof.runtime.files import replacing
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.randomness import reseed, seeded
from heatproof.speedups.graphs import RecordedStep, own_stream
from heatproof.training.schedule import Schedule

Losses = dict[str, Tensor]
CHECKPOINT_SECONDS = 30
STEPS_BETWEEN_LOOKS = {False: 4, True: 100}
"""At the loss, the clock and the progress bar, by whether a look has to wait for a GPU."""
COLLAPSE_CHECKS = (0.1, 0.2, 0.4, 0.7, 1)
"""As shares of the run. Most collapses come early, while the rate and ε rise."""


class Diverged(InputError):
    """The loss stopped being finite. The module is left with its last good weights."""


class Collapsed(Exception):
    """The model has lost most of what it knew."""


@dataclass
class Log:
    step: int = 0
    epochs: list[dict[str, float]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: {"attacks": 0.0, "training": 0.0, "other": 0.0})
    sums: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    key: str
    """Names the run, so that another run cannot resume from this file."""

    def save(self, weights: Any, optimisers: list[torch.optim.Optimizer], log: Log, best: Any) -> None:
        states = [optimiser.state_dict() for optimiser in optimisers]
        state = {"key": self.key, "weights": weights, "optimisers": states, "log": vars(log), "best": best}
        torch.save(state, buffer := io.BytesIO())  # on a file, it would turn a full disk into an obscure error
        with replacing(self.path) as scratch:
            scratch.write_bytes(buffer.getbuffer())

    def resume(self, module: nn.Module, optimisers: list[torch.optim.Optimizer], log: Log) -> Any:
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise InputError(f"The checkpoint {self.path} is damaged. Delete it to start again.") from error
        if state["key"] != self.key:
            raise InputError(
                f"{self.path} is from an unfinished run with other settings, data or weights. "
                "Repeat that command to finish it, delete the file, or choose another --out."
            )
        module.load_state_dict(state["weights"])
        for optimiser, stored in zip(optimisers, state["optimisers"]):
            optimiser.load_state_dict(optimiser.state_dict() | {"state": stored["state"]})  # the device may differ
        vars(log).update(state["log"])
        return state["best"]


def fit(
    module: nn.Module,
    count: int,
    losses: Callable[..., Losses],
    schedule: Schedule,
    *,
    fetch: Callable[[Tensor], tuple[Tensor, ...]] = lambda rows: (rows,),
    repeatable: bool = True,
    seed: int = 0,
    validate: Callable[[], float] | None = None,
    has_collapsed: Callable[[], bool] | None = None,
    checkpoint: Checkpoint | None = None,
    attack_seconds: Callable[[], float] = float,
    progress: Progress = silent,
) -> Log:
    """Lower the sum of `losses(*fetch(rows), progress)` over `count` rows. A resumed run ends as an unbroken one would.

    `repeatable` says that `losses` keeps no state outside tensors, so that a GPU may replay a recording of it.
    `attack_seconds` says how long its last call spent on attacks.
    """
    log, device = Log(), next(module.parameters()).device
    per_epoch = max(1, round(count / schedule.batch_size))
    steps = max(1, round(per_epoch * schedule.epochs))
    step = _Step(module, losses, schedule, repeatable, attack_seconds)
    best = checkpoint.resume(module, step.optimisers, log) if checkpoint and checkpoint.path.exists() else None
    schedulers = [schedule.scheduler(optimiser, log.step, steps) for optimiser in step.optimisers]
    good, saved_at = snapshot(module), time.perf_counter()
    batches: tuple[Tensor, ...] = ()
    with own_stream(device):
        while log.step < steps:
            epoch, position = divmod(log.step, per_epoch)
            progress(f"epoch {epoch + 1} of {math.ceil(schedule.epochs)}", log.step / steps)
            if position == 0 or not batches:
                batches = torch.randperm(count, generator=seeded(seed, epoch)).tensor_split(per_epoch)
            stretch = batches[position : position + min(STEPS_BETWEEN_LOOKS[device.type == "cuda"], steps - log.step)]
            if not step.take((fetch(rows) for rows in stretch), schedulers, log, steps, seed):
                module.load_state_dict(good)
                raise Diverged(f"Training diverged in epoch {epoch + 1}. Lower the rate (--lr).")
            trained = time.perf_counter()
            due = any(log.step - len(stretch) < share * steps <= log.step for share in COLLAPSE_CHECKS)
            if due and has_collapsed and has_collapsed():
                raise Collapsed
            epoch_over = log.step % per_epoch == 0 or log.step == steps
            if epoch_over and _close_epoch(log, position + len(stretch), validate) and schedule.keep_best:
                best = snapshot(module)
            if (epoch_over or trained - saved_at > CHECKPOINT_SECONDS) and _is_finite(module):
                good, saved_at = snapshot(module), trained
                if checkpoint:
                    checkpoint.save(good, step.optimisers if log.step < steps else [], log, best)
            log.seconds["other"] += time.perf_counter() - trained
    module.zero_grad()
    if not _is_finite(module):
        module.load_state_dict(good)
        raise Diverged("Training diverged in its last step. Lower the rate (--lr).")
    if best:
        module.load_state_dict(best)
    return log


@dataclass
class _Step:
    module: nn.Module
    losses: Callable[..., Losses]
    schedule: Schedule
    repeatable: bool
    attack_seconds: Callable[[], float]

    def __post_init__(self) -> None:
        self.optimisers = self.schedule.optimisers(self.module)
        self._weights = [weight for weight in self.module.parameters() if weight.requires_grad]
        self._recorded = RecordedStep(lambda: _changing(self.module, self.optimisers)) if self.repeatable else None
        self._names: list[str] = []
        self._attack_share = 0.0

    def take(self, batches: Iterable[tuple[Tensor, ...]], schedulers: Any, log: Log, steps: int, seed: int) -> bool:
        """Train on each batch, and say whether all stayed finite. Only the end waits for a GPU."""
        device, started = self._weights[0].device, time.perf_counter()
        values, names = [], []
        reseed(seed, log.step)  # a data set may augment as it is read
        for batch in batches:
            inputs = *(send(each, device) for each in batch), torch.full((), log.step / steps, device=device)
            values.append(self._recorded(self._run, inputs) if self._recorded else self._run(*inputs))
            names += [*self._names, None]  # a user's loss may have other terms at each step
            for scheduler in schedulers:
                scheduler.step()
            log.step += 1
            reseed(seed, log.step)
        numbers = torch.cat(values).tolist()
        for name, number in zip(names, numbers):
            if name is not None:
                log.sums[name] = log.sums.get(name, 0) + number
        spent = time.perf_counter() - started
        log.seconds["attacks"] += spent * self._attack_share
        log.seconds["training"] += spent * (1 - self._attack_share)
        return math.isfinite(sum(numbers))

    def _run(self, *inputs: Tensor) -> Tensor:
        """The loss terms, and the size of their gradient."""
        started = time.perf_counter()
        terms = self.losses(*inputs)
        self._names, values = list(terms), torch.stack(list(terms.values()))
        for weight in self._weights:
            weight.grad = None
        values.sum().backward(inputs=self._weights)
        size = nn.utils.clip_grad_norm_(self._weights, self.schedule.clip, foreach=True)
        for optimiser in self.optimisers:
            optimiser.step()
        self._attack_share = self.attack_seconds() / (time.perf_counter() - started)
        return torch.cat([values.detach(), size[None].to(values)])


def _changing(module: nn.Module, optimisers: list[torch.optim.Optimizer]) -> list[Tensor]:
    """The tensors that a step writes to."""
    kept = [value for each in optimisers for state in each.state.values() for value in state.values()]
    return [*module.parameters(), *module.buffers(), *filter(torch.is_tensor, kept)]


def _close_epoch(log: Log, steps: int, validate: Callable[[], float] | None) -> bool:
    """Log the epoch, and say whether it is the best so far."""
    entry = defaultdict(float, {name: total / steps for name, total in log.sums.items()})
    if validate:
        entry["validation_accuracy"] = validate()
    log.epochs.append(dict(entry))
    log.sums = {}
    return all(entry["validation_accuracy"] >= past.get("validation_accuracy", 0) for past in log.epochs)


def snapshot(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def _is_finite(module: nn.Module) -> bool:
    return bool(torch.stack([tensor.isfinite().all() for tensor in module.state_dict().values()]).all())
