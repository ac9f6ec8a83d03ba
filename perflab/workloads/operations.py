"""The operations whose layers a workload can hold: those whose folder has a `readers.py`."""

import importlib
import importlib.util
import pkgutil
from functools import cache

from perflab import ops
from perflab.ops.reading import Readers


@cache
def all_readers() -> list[Readers]:
    """In the order of their folders' names."""
    folders = sorted(found.name for found in pkgutil.iter_modules(ops.__path__) if found.ispkg)
    modules = (f"{ops.__name__}.{folder}.readers" for folder in folders)
    return [importlib.import_module(module).READERS for module in modules if importlib.util.find_spec(module)]
