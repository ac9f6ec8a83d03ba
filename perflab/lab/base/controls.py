"""Widgets that redraw a figure, in live JupyterLab alone."""

from collections.abc import Callable, Collection
from typing import Any

from IPython import get_ipython
from IPython.display import HTML, display

from perflab.core.errors import InputError, WrongAnswerError

# A saved notebook keeps a widget's place but not its state. This takes that place whenever no widget is in it.
_RUN_AGAIN = """<style>
.jp-OutputArea-child:has(+ .jp-OutputArea-child .perflab-run-again):not(:has(.widget-box)),
.jp-OutputArea-child:has(.widget-box) + .jp-OutputArea-child:has(.perflab-run-again) { display: none }
</style><p class="perflab-run-again">Run the notebook again to get these controls back.</p>"""


def is_live() -> bool:
    """JupyterLab offers its kernel a keyboard, and papermill and nbconvert do not."""
    kernel = getattr(get_ipython(), "kernel", None)
    return bool(kernel and kernel.get_parent().get("content", {}).get("allow_stdin"))


def explore(
    draw: Callable[..., list[Any]],
    controls: Callable[[Any], dict[str, Any]],
    without_effect: Callable[[dict[str, Any]], Collection[str]] = lambda values: (),
    **start: Any,
) -> None:
    """Show `draw(**start)`. In live JupyterLab, the widgets that `controls(ipywidgets)` makes redraw it.

    `without_effect` names those that the others' values leave idle. A batch run makes no widgets: they export blank,
    and an error inside one would not fail the run.
    """
    if not is_live():
        display(*draw(**start))
        return
    import ipywidgets

    widgets, status, output = controls(ipywidgets), ipywidgets.Label(), ipywidgets.Output()

    def redraw(_: object = None) -> None:
        values = {name: widget.value for name, widget in widgets.items()}
        for name, widget in widgets.items():
            widget.disabled = name in without_effect(values) or len(getattr(widget, "options", "many")) == 1
        status.value = "Working…"
        with output:
            output.clear_output(wait=True)
            try:
                display(*draw(**values))
            except (InputError, MemoryError, WrongAnswerError) as error:
                print(error)
        status.value = ""

    for name, widget in widgets.items():
        if hasattr(widget, "max"):
            widget.max, widget.min = max(widget.max, start[name]), min(widget.min, start[name])
            widget.continuous_update = False
        widget.value, widget.description = start[name], name.replace("_", " ")
        widget.style.description_width = "7em"
        widget.observe(redraw, "value")
    row = ipywidgets.Box(list(widgets.values()), layout={"flex_flow": "row wrap"})
    display(ipywidgets.VBox([row, status, output]), HTML(_RUN_AGAIN))
    redraw()
