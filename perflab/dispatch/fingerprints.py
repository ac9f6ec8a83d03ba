"""Tells one build of a package or of a compiled library from another. It needs only the standard library."""

import functools
import hashlib
import os
import uuid
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

# A larger file is told by its size and its time, since reading it would hold up the first call.
MAX_HASHED_BYTES = 64 << 20
# For a library that was replaced on disk after this process had loaded it. No other process can match it.
_AS_LOADED_HERE = uuid.uuid4().hex


def changed(libraries: Mapping[str, str]) -> list[str]:
    """Which of these, each named "package NAME" or "file PATH", are here in another build."""
    probes = {"package": package_fingerprint, "file": file_fingerprint}
    found = {name: probes[kind](what) for name in libraries for kind, what in [name.split(" ", 1)] if kind in probes}
    return [name for name, fingerprint in found.items() if fingerprint not in (None, libraries[name])]


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """By name. A file that has only moved is the same."""
    unmatched = set(before.values()) ^ set(now.values())
    return [name for name, fingerprint in (*now.items(), *before.items()) if fingerprint in unmatched]


def package_fingerprint(name: str) -> str | None:
    """Its version, and a digest of the installer's record of its files, which tells two builds of a version apart."""
    try:
        package = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None
    records = (package.read_text("RECORD") or "").splitlines()
    # The others depend on the installer and on the environment's path.
    own = sorted(line for line in records if not any(part in line for part in ("../", ".dist-info/", "__pycache__")))
    return f"{package.version} {hashlib.sha256(''.join(own).encode()).hexdigest()[:20]}"


def file_fingerprint(path: str) -> str | None:
    try:
        status = os.stat(path)
        return _file_fingerprint(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError:
        return None


@functools.cache
def _file_fingerprint(path: str, inode: int, size: int, written: int, touched: int) -> str:
    if not path.endswith(".py") and f"{path} (deleted)" in mapped_code().values():
        return _AS_LOADED_HERE
    if size > MAX_HASHED_BYTES:
        return f"{size} {written}"
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:20]


def loaded_fingerprint(path: str) -> str:
    """Of a file that this process has loaded, and that may be gone by now."""
    return file_fingerprint(path) or _AS_LOADED_HERE


def mapped_code() -> dict[range, str]:
    """The files of machine code in this process, by their addresses. Only Linux lists them."""
    maps, found = Path("/proc/self/maps"), {}
    for line in os.fsdecode(maps.read_bytes()).splitlines() if maps.exists() else ():
        addresses, permissions, *_, path = line.split(maxsplit=5)
        if "x" in permissions and path.startswith("/"):
            start, end = addresses.split("-")
            found[range(int(start, 16), int(end, 16))] = path
    return found
