"""Audit and harden the heat maps of image classifiers."""

from importlib import import_module
from typing import Any

__version__ = "0.4.0"
FORMAT = 1
"""Of run folders and model files."""

# Resolved on first use, so that `heatproof --help` does not wait for PyTorch.
_HOMES = {
    "Classifier": "models.classifier",
    "InputError": "errors",
    "attack": "attacks.api",
    "audit": "auditing.audit",
    "example_data": "data.sources",
    "explain": "explainers.api",
    "harden": "hardening.harden",
    "leak": "extraction.leak",
    "load": "models.loading",
    "open_run": "runs.reading",
    "plot": "report.plot",
    "save": "models.saving",
    "study": "studies.run",
    "train": "training.train",
    "write_run": "runs.folder",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'heatproof' has no attribute {name!r}")
    return getattr(import_module(f"heatproof.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
