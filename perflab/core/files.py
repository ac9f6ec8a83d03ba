"""Where perflab keeps its files, and how it writes them and shares them between runs."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from perflab.core.errors import InputError, MissingFileError

PACKAGE = Path(__file__).resolve().parents[1]


def bundled(folder: str) -> Path:
    """`data` or `notebooks`: inside the package when installed from a wheel, beside it in a checkout."""
    installed = PACKAGE / "_bundled" / folder
    return installed if installed.is_dir() else PACKAGE.parent / folder


def cache_folder() -> Path:
    if chosen := os.environ.get("PERFLAB_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("perflab")


def where_sought(path: str | os.PathLike[str]) -> str:
    """For a message about a missing file. A notebook's folder is often not the one that its user has in mind."""
    return "" if Path(path).is_absolute() else f" in {Path.cwd()}"


def read_named(path: Path) -> bytes:
    """Of a file that the user named."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise MissingFileError(f"there is no file {path}{where_sought(path)}") from None


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the whole new one, even if this process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Keeps other runs from `path`. If one has it, this waits, or raises `InputError` with the `refusal` if given.

    The lock is on a hidden file beside it, which stays. The system frees it when its process ends, however that is.
    """
    import filelock

    path = path.resolve()
    try:
        held = filelock.FileLock(path.with_name(f".{path.name}.lock")).acquire(blocking=refusal is None)
    except filelock.Timeout:
        raise InputError(refusal) from None
    with held:
        yield
