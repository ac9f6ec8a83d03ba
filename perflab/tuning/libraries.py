"""Finds the packages and the compiled libraries that a user's functions depend on."""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from perflab.core.identity import Reached, is_installed, is_library
from perflab.core.operation import Libraries
from perflab.dispatch.fingerprints import loaded_fingerprint, mapped_code, package_fingerprint

_CODE_SUFFIXES = ".py", *EXTENSION_SUFFIXES
_SYSTEM_FOLDERS = "/lib", "/usr/lib", f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"
_NOT_THIRD_PARTY = {*sys.stdlib_module_names, "__main__", "perflab"}
_packages_by_module = cache(metadata.packages_distributions)


def libraries_of(reached: Reached) -> Libraries:
    """Those that the functions name or import, and the packages that those require. Every call involves NumPy."""
    values = [part for value in reached.values for part in (value, *_cffi_members(value))]
    found = {f"file {path}": loaded_fingerprint(path) for path in _compiled_files(values)}
    modules = {name: sys.modules[name] for value in values for name in _homes(value) if name in sys.modules}
    for name, module in modules.items():
        file = getattr(module, "__file__", None)
        if file and _is_third_party(name) and (is_library(file) or not file.endswith(".py")):
            found[f"file {file}"] = loaded_fingerprint(os.path.realpath(file))
            # The version on disk need not be the one that is loaded.
            if isinstance(version := vars(module).get("__version__"), str):
                found[f"module {name}"] = version
    own = {name.partition(".")[0] for name, module in modules.items() if not is_installed(module)}
    for top in {name.partition(".")[0] for name in (*modules, *reached.imports, "numpy")}:
        if _is_third_party(top):
            found |= _of_top_module(top, top in own, id(getattr(sys.modules.get(top), "__spec__", None)))
    return dict(sorted(found.items())) | {"module python": platform.python_version()}


def loaded_libraries() -> Libraries:
    """The compiled code in this process that neither the system nor a package brought, however it was loaded."""
    paths = {path.removesuffix(" (deleted)") for path in mapped_code().values()}
    own = (path for path in paths if not (path.startswith(_SYSTEM_FOLDERS) or "-packages/" in path))
    return {f"file {path}": loaded_fingerprint(path) for path in own if path != os.path.realpath(sys.executable)}


def _is_third_party(module: str) -> bool:
    return module.partition(".")[0] not in _NOT_THIRD_PARTY


def _homes(value: Any) -> list[str]:
    if isinstance(value, ModuleType):
        return [value.__name__]
    return [name for name in (getattr(value, "__module__", None), type(value).__module__) if isinstance(name, str)]


@lru_cache(256)
def _of_top_module(name: str, is_own: bool, spec: int) -> Libraries:
    """Reloading gives a module a new `spec`. The code of the user's `is_own` modules is in the functions' digest."""
    if found := _with_requirements([name]):
        return found
    if is_own or not (files := _files_of(name)):
        return {}
    if is_library(str(files[0])) and (found := _with_requirements(_packages_by_module().get(name, []))):
        return found
    return {f"file {file}": loaded_fingerprint(str(file)) for file in files}


def _files_of(name: str) -> list[Path]:
    try:
        spec = find_spec(name)
    except ValueError:
        return []
    if spec and spec.submodule_search_locations:
        paths = [path for folder in spec.submodule_search_locations for path in Path(folder).rglob("*")]
        return sorted(path for path in paths if path.name.endswith(_CODE_SUFFIXES))
    return [Path(spec.origin)] if spec and spec.origin else []


def _with_requirements(names: Iterable[str]) -> Libraries:
    found, waiting = {}, list(names)
    while waiting:
        name = re.sub(r"[-_.]+", "-", waiting.pop()).lower()
        if name != "perflab" and f"package {name}" not in found and (fingerprint := package_fingerprint(name)):
            found[f"package {name}"] = fingerprint
            required = (line for line in metadata.requires(name) or () if not re.search(r"\bextra\s*==", line))
            waiting += [re.split(r"[^\w.-]", line)[0] for line in required]
    return found


def _cffi_members(value: Any) -> Iterator[Any]:
    """The functions of a library that cffi has loaded."""
    if (type(value).__module__, type(value).__name__) in (("cffi.api", "FFILibrary"), ("_cffi_backend", "Lib")):
        for name in dir(value):
            try:
                yield getattr(value, name)
            except (AttributeError, NotImplementedError):
                # It was declared, and the library lacks it.
                continue


def _compiled_files(values: Iterable[Any]) -> set[str]:
    """Those behind the handles and the function pointers of ctypes and cffi."""
    files, names, addresses, cffi = set(), [], [], sys.modules.get("_cffi_backend")
    for value in values:
        if isinstance(value, ctypes._CFuncPtr):  # type: ignore[attr-defined]
            addresses.append(ctypes.cast(value, ctypes.c_void_p).value or 0)
            value = (value._objects or {}).get("0")
        if isinstance(value, ctypes.CDLL) and value._name:
            if os.path.isfile(value._name):
                files.add(os.path.realpath(value._name))
            else:
                names.append(os.path.basename(value._name))
        elif cffi and isinstance(value, cffi.FFI.CData) and cffi.typeof(value).kind == "function":
            addresses.append(int(cffi.FFI().cast("uintptr_t", value)))
    for span, path in mapped_code().items() if names or addresses else ():
        if any(address in span for address in addresses) or os.path.basename(path).startswith(tuple(names)):
            files.add(path.removesuffix(" (deleted)"))
    return files
