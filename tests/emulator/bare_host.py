"""Hides every package that a bare GPU host lacks, so that a rehearsal on any machine finds what would be missing."""

import os
import shutil
import sys
from importlib import metadata
from importlib.machinery import PathFinder

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_NAMES = "numpy numba scipy pandas psutil rich cloudpickle pytest hypothesis torch cupy-cuda12x cupy-cuda13x"


def distributions_on_host():
    """Those that are needed, and all that they bring."""
    installed = {canonicalize_name(each.name): each for each in metadata.distributions()}
    found = [name for name in _NAMES.split() if name in installed]
    for name in found:
        for requirement in map(Requirement, installed[name].requires or ()):
            brought = canonicalize_name(requirement.name)
            is_optional = requirement.marker and not requirement.marker.evaluate({"extra": ""})
            if brought in installed and brought not in found and not is_optional:
                found.append(brought)
    return set(found)


def hide_other_packages():
    on_host = distributions_on_host() | {"perflab"}
    owners = metadata.packages_distributions()
    # Some distributions install a stray folder with the name of one of ours.
    hidden = {module for module, names in owners.items() if on_host.isdisjoint(map(canonicalize_name, names))}
    hidden -= {"benchmarks", "tests", "nvidia"}

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            return None if name in hidden else super().find_spec(name, path, target)

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
    _hide_toolkit_programs()


def _hide_toolkit_programs():
    from cuda import pathfinder

    pathfinder.find_nvidia_binary_utility = lambda name: None
    os.environ["PATH"] = os.pathsep.join(filter(_is_not_a_toolkits, os.environ["PATH"].split(os.pathsep)))


def _is_not_a_toolkits(folder):
    """The emulator needs g++, whatever lies beside it."""
    return shutil.which("g++", path=folder) or not shutil.which("cuobjdump", path=folder)
