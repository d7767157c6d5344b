"""Passing changes to a user's module, which other threads may be running too."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

turn = threading.RLock()
"""Held while any module is not as its owner left it. There is just one, since modules may share parts."""


@contextmanager
def watching(parts: Iterable[nn.Module], hook: Callable[[nn.Module, Any, Any], Any]) -> Iterator[None]:
    """Hook the passes that this thread makes."""
    watcher = threading.get_ident()

    def own_passes(*call: Any) -> Any:
        return hook(*call) if threading.get_ident() == watcher else None

    with turn, ExitStack() as stack:
        for part in parts:
            if not isinstance(part, torch.jit.ScriptModule):
                stack.callback(part.register_forward_hook(own_passes).remove)
        yield


@contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """A module that is in that mode already keeps no other thread waiting."""
    with nullcontext() if torch.compiler.is_compiling() else turn:  # a lock cannot be traced
        if flipped := [part for part in module.modules() if getattr(part, "training", training) != training]:
            for part in flipped:
                part.training = training
            try:
                yield
            finally:
                for part in flipped:
                    part.training = not training
            return
    yield
