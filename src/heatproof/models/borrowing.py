"""Passing changes to a user's module, which other threads may be running too.

Models may share parts, so the books are kept part by part. Threads whose models share none never wait for each other.
"""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)
Setting = tuple[nn.Module, str]
_CHECKPOINTING = ("grad_checkpointing", "gradient_checkpointing", "memory_efficient")

_books = threading.Condition()
"""Guards the two tables below, and is never held during a pass."""
_claims: dict[int, set[nn.Module]] = {}
"""The parts that each thread is hooking or copying."""
_settings: dict[Setting, list[Any]] = {}
"""For each changed attribute, its owner's value and then one for each borrower."""


@contextmanager
def watching(parts: Iterable[nn.Module], hook: Callable[[nn.Module, Any, Any], Any]) -> Iterator[None]:
    """Hook the passes that this thread makes."""
    watcher, parts = threading.get_ident(), set(parts)

    def own_passes(*call: Any) -> Any:
        return hook(*call) if threading.get_ident() == watcher else None

    with _claiming(parts), ExitStack() as stack:
        with _books:  # PyTorch numbers hooks from one counter
            for part in parts:
                if not isinstance(part, torch.jit.ScriptModule):
                    stack.callback(part.register_forward_hook(own_passes).remove)
        yield


@contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """Threads share the mode without waiting, and the last to leave puts the owner's back.

    Gradient checkpointing is off meanwhile, since it would run layers again after the mode is put back.
    """
    parts = list(module.modules())
    wanted = [((part, "training"), training) for part in parts]
    wanted += [((part, name), False) for part in parts for name in _CHECKPOINTING if name in part.__dict__]
    lock, settings = (nullcontext(), {}) if torch.compiler.is_compiling() else (_books, _settings)  # neither traces
    with lock:
        changes = [(key, value) for key, value in wanted if key in settings or getattr(*key, value) != value]
        for key, value in changes:
            settings.setdefault(key, [getattr(*key)]).append(value)
            setattr(*key, value)
    try:
        yield
    finally:
        with lock:
            for key, _ in changes:
                settings[key].pop()
                setattr(*key, settings[key][-1])
                if len(settings[key]) == 1:
                    del settings[key]


def owners_copy(module: M, made: dict[int, Any]) -> M:
    """A deep copy without any thread's passing changes. `made` is deepcopy's table of what is copied already."""
    parts = set(module.modules())
    with _claiming(parts):
        with _books:
            modes = {(part, "training"): part.training for part in parts if hasattr(part, "training")}
            owners = modes | {key: values[0] for key, values in _settings.items() if key[0] in parts}
        twin = copy.deepcopy(module, made)
    twins = dict(zip(module.modules(), twin.modules()))
    for (part, name), value in owners.items():
        setattr(twins[part], name, value)
    return twin


@contextmanager
def _claiming(parts: set[nn.Module]) -> Iterator[None]:
    """Wait until no other thread has any of these. One that has a claim already goes on, so none can deadlock."""
    thread = threading.get_ident()
    with _books:
        before = _claims.get(thread, set())
        _books.wait_for(lambda: before or all(parts.isdisjoint(theirs) for theirs in _claims.values()))
        _claims[thread] = before | parts
    try:
        yield
    finally:
        with _books:
            _claims[thread] = before
            if not before:
                del _claims[thread]
            _books.notify_all()
