"""A user's own code, named as `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import inspect
import sys
import sysconfig
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from heatproof.errors import InputError

USER_MODULE_PREFIX = "heatproof_user_"


def absolute(spec: str) -> str:
    """The same spec, valid from any working directory."""
    where, _, name = spec.rpartition(":")
    return f"{Path(where).resolve()}:{name}" if where.endswith(".py") else spec


def source_file(spec: str) -> Path | None:
    """The file that holds the code. A module that is not imported yet gets imported."""
    where = spec.rpartition(":")[0]
    found = where if where.endswith(".py") else getattr(_module(where), "__file__", None)
    return Path(found) if found else None


def imported_files(spec: str) -> list[Path]:
    """The files that importing the code brings in, apart from installed libraries. It needs a fresh process."""
    import_object(spec)
    own = source_file(spec)
    libraries = [Path(each).resolve() for each in (sysconfig.get_path("stdlib"), Path(__file__).parents[1])]
    modules = {module for name, module in sys.modules.items() if name not in ("__main__", "__mp_main__")}
    # Not getattr, which wakes lazy modules.
    files = {Path(file).resolve() for module in modules if (file := inspect.getattr_static(module, "__file__", None))}
    return sorted(
        file
        for file in files - {own and own.resolve()}
        if file.is_file()
        and not {"site-packages", "dist-packages"} & set(file.parts)
        and not any(map(file.is_relative_to, libraries))
    )


def import_object(spec: str) -> Any:
    where, _, name = spec.rpartition(":")
    module = _module(where)
    if not hasattr(module, name):
        raise InputError(f"{where} defines no {name!r}.")
    return getattr(module, name)


def _module(where: str) -> ModuleType:
    try:
        if where.endswith(".py"):
            return _run_file(Path(where).resolve())
        _allow_imports_from(Path.cwd())
        return importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise InputError(f"Could not import {where}: {type(error).__name__}: {error}") from error


def _run_file(path: Path) -> ModuleType:
    name = f"{USER_MODULE_PREFIX}{path.stem}_{zlib.crc32(path.read_bytes()):x}"
    if name not in sys.modules:
        _allow_imports_from(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _allow_imports_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
