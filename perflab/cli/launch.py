"""Opens the notebooks in JupyterLab."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from perflab.core.files import PACKAGE, bundled


def notebooks_to_edit() -> Path:
    """A checkout's own notebooks, or else copies in ./notebooks. A file already there is never replaced."""
    source = bundled("notebooks")
    if PACKAGE not in source.parents:
        return source
    folder = Path("notebooks").absolute()
    folder.mkdir(exist_ok=True)
    for notebook in sorted(source.glob("*.ipynb")):
        if not os.path.lexists(folder / notebook.name):
            shutil.copyfile(notebook, folder / notebook.name)
    return folder


def open_lab(arguments: Sequence[str]) -> NoReturn:
    """In this process, so that Ctrl-C and the exit status are JupyterLab's own."""
    from jupyterlab.labapp import main

    sys.exit(main([str(notebooks_to_edit()), *arguments]))
