"""The public calls' keywords, checked against their annotations before any work starts."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from inspect import Parameter, signature
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

from heatproof.errors import InputError, unknown

P = ParamSpec("P")
T = TypeVar("T")
_KINDS: dict[Any, tuple[str, Callable[[Any], bool]]] = {
    bool: ("True or False", lambda value: isinstance(value, int) or getattr(value, "dtype", None) == "bool"),
    str: ("a string", lambda value: isinstance(value, str)),
    os.PathLike: ("a path", lambda value: isinstance(value, os.PathLike)),
    dict: ("a dict", lambda value: isinstance(value, Mapping)),
    Sequence: ("a list", lambda value: isinstance(value, Iterable) and not isinstance(value, str)),
    Callable: ("a function", callable),
    NoneType: ("None", lambda value: value is None),
}
"""Numbers, models and images have checks of their own, which can say more."""


def checked(function: Callable[P, T]) -> Callable[P, T]:
    parameters = signature(function).parameters
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        for name, value in kwargs.items():
            if name in parameters:
                _require(name, value, parameters[name].annotation)
            elif not takes_any:
                raise unknown("option", name, parameters)
        return function(*args, **kwargs)

    return call


def _require(name: str, value: Any, annotation: Any) -> None:
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    kinds = [get_origin(option) or option for option in options]
    if all(kind in _KINDS for kind in kinds) and not any(_KINDS[kind][1](value) for kind in kinds):
        raise InputError(f"{name} must be {' or '.join(_KINDS[kind][0] for kind in kinds)}, but is {value!r}.")
