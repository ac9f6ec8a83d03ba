"""The launch_bounds notebook: what a bound does to registers, spills and occupancy."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from IPython.display import HTML, display

from perflab.backends.cuda.launch import MAX_THREADS
from perflab.backends.cuda.occupancy import ARCHITECTURES
from perflab.backends.cuda.rtc import has_nvrtc
from perflab.core.errors import InputError
from perflab.core.files import where_sought
from perflab.core.layout import FLOAT_TYPES
from perflab.cudalab import voxel_bounds
from perflab.cudalab.advice import advise
from perflab.cudalab.build_flags import given_flags
from perflab.cudalab.compilers import compilers, supported_architectures
from perflab.cudalab.inputs import file_and_name, input_of, is_source_text
from perflab.cudalab.records import BoundRecord, read_bound_records
from perflab.cudalab.sweep import WRITTEN, Request, macros
from perflab.cudalab.sweep import sweep as compile_sweep
from perflab.cudalab.tables import bounds_cells, bounds_table, other_findings, specialisation
from perflab.cudalab.voxel_bounds import BOUNDS, NARROW, ORIGINAL, TUNED, TUNED_BOUND, Subject
from perflab.figures.tables import as_text, paragraphs
from perflab.lab.base import parameters
from perflab.lab.base.controls import explore
from perflab.lab.base.notebook import Notebook
from perflab.lab.launch_bounds import bounds_figures, bounds_text, fit_map
from perflab.lab.launch_bounds.bounds_figures import Pair

USUAL_ARCHITECTURES = "sm_70,sm_80,sm_90"
# For kernels in Python: two cards for servers, and two for desks, which have much less shared memory.
PYTHON_ARCHITECTURES = "sm_80", "sm_86", "sm_90", "sm_120"
# The kernels that change most are drawn, and of those the first few are listed.
MAX_DRAWN, MAX_LISTED = 6, 3
_NO_BOUNDS = "Triton sets the bound itself, from num_warps, so no other is tried. The map has its configurations."
_CURES = (
    "The pressure in the trilinear kernels comes from 64-bit addresses, so 32-bit indices relieve it with no lower "
    "bound. The tuned forward kernel has no channel loop to unroll, and reuses each blended plane. The tuned backward "
    "kernel gathers, which removes its eight atomic additions for each value and makes the result repeatable."
)


class LaunchBounds(Notebook):
    """`before` is a bound, or "written" for each kernel as it is written. `after` is one or two, or "advised"."""

    def __init__(
        self,
        *,
        source: Any = None,
        kernel: Any = None,
        arguments: Any = None,
        architectures: Any = USUAL_ARCHITECTURES,
        dtype: Any = "float32",
        before: Any = WRITTEN,
        after: Any = "advised",
        sweep: Any = None,
        defines: Any = None,
        include: Any = None,
        options: Any = None,
        compiler: Any = None,
        compile_commands: Any = None,
        block_size: Any = None,
    ) -> None:
        super().__init__(None, "standard")
        self._source = None if parameters.is_unset(source) else source
        is_path = isinstance(source, Path) or (isinstance(self._source, str) and not is_source_text(source))
        if is_path and not (file := file_and_name(source)[0]).is_file():
            raise InputError(f"parameter source: there is no file {file}{where_sought(str(file))}")
        self._input = None if self._source is None else input_of(self._source, _text_or_none(kernel))
        self._python = self._input.python.kernel if self._input and self._input.python else None
        self._kernel = None if self._python else _text_or_none(kernel)
        self._has_usual_architectures = parameters.is_unset(architectures) or architectures == USUAL_ARCHITECTURES
        named = USUAL_ARCHITECTURES if self._has_usual_architectures else architectures
        self._architectures = parameters.several("architectures", named, _architecture)
        self._dtype = parameters.choice("dtype", dtype, FLOAT_TYPES)
        self._before = WRITTEN if _is_word(before, WRITTEN, "as written") else _bound("before", before)
        self._afters = [] if _is_word(after, "advised") else parameters.several("after", after, _bound, [1, 2])
        self._settings: dict[str, Any] = {
            "arguments": None if parameters.is_unset(arguments) else arguments,
            "defines": _defines(defines),
            "include": [] if parameters.is_unset(include) else parameters.several("include", include, _folder),
            "options": () if parameters.is_unset(options) else options,
            "compiler": _text_or_none(compiler),
            "compile_commands": _text_or_none(compile_commands),
            "block_size": None if parameters.is_unset(block_size) else _bound("block_size", block_size),
        }
        given_flags(self._settings["options"])
        asked = (bound for bound in (self._before, self._settings["block_size"]) if isinstance(bound, int))
        self._imposed = sorted({*BOUNDS, *asked, *self._afters}, reverse=True)
        self._recorded: list[BoundRecord] = []
        if not parameters.is_unset(sweep):
            self._recorded = read_bound_records(Path(str(sweep)))
            if ignored := [name for name in self._settings if name in self._chosen]:
                raise InputError(f"parameter {ignored[0]} would be ignored: a recorded sweep is not compiled again")
        elif not (self._input or has_nvrtc()):
            self._recorded = read_bound_records(voxel_bounds.shipped_sweep())
        self._is_ours = (
            any(r.source == ORIGINAL.file.name for r in self._recorded) if self._recorded else not self._input
        )
        self._is_built = bool(self._input and self._input.kind in ("ptx", "binary") and not self._recorded)

    @property
    def results(self) -> pd.DataFrame:
        """As `perflab.launch_bounds` gives them."""
        return bounds_table(self._records)

    @property
    def can_compile(self) -> bool:
        """NVRTC exists only for Linux and Windows."""
        return has_nvrtc()

    def finding(self) -> None:
        if self._is_triton:
            self._finding(*fit_map.summary(self._records))
            return
        (first, *others), count = self._drawn, len(self._kernels)
        lead = max(self._pairs(first), key=bounds_text.change_size)
        pairs = [(first, lead)] + [
            (k, pair) for k in others[:1] for pair in self._pairs(k) if pair[0].arch == lead[0].arch
        ]
        sentences = [f"On {lead[0].arch}, {bounds_text.change(self._short_names[k], pair)}." for k, pair in pairs]
        sentences += [f"In {self._short_names[first]}: {text[0].lower()}{text[1:]}" for text in lead[1].findings[:1]]
        if count > len(pairs):
            sentences.append(f"Of its {count} kernels, no other changes more.")
        self._finding(*sentences)

    def kernel_source(self) -> Any:
        if self._python:
            return HTML(bounds_text.python_source(self._python.function))
        given = self._input
        texts = {given.path.name: given.text} if given and given.kind == "source" else {}
        listed = {kernel: self._pair_with_code(kernel)[0] for kernel in self._drawn[:MAX_LISTED]}
        # Instances of one template have one source.
        distinct = {record.kernel.partition("<")[0]: (kernel, record) for kernel, record in reversed(listed.items())}
        blocks = [bounds_text.kernel_source(self._short_names[k], record, texts) for k, record in distinct.values()]
        return HTML("".join(reversed(blocks)))

    def what_fits(self) -> go.Figure:
        """A map by architecture: of a Triton kernel's configurations, or else of the bounds of the drawn kernels."""
        if self._is_triton:
            records = self._records
            labels = fit_map.configuration_labels(records)
        else:
            records = [record for name in self._drawn for record in self._records if _name(record) == name]
            trimmed = fit_map.without_shared_defines(records)
            labels = [bounds_text.row_label(self._short_names[_name(record)], record) for record in trimmed]
        return fit_map.figure(records, labels, self._subtitle)

    def specialisation(self) -> Any:
        """What the example arguments made of a kernel in Python."""
        sentences = specialisation(self._records)
        return HTML(paragraphs(sentences)) if sentences else None

    def spills(self) -> Any:
        """What `before_and_after` draws, in words."""
        if self._is_triton:
            return HTML(paragraphs([_NO_BOUNDS]))
        sentences = [bounds_text.where_it_spills(self._short_names[k], self._pairs(k)) for k in self._drawn]
        if len(self._kernels) > len(self._drawn):
            sentences.append(f"These are the {len(self._drawn)} of {len(self._kernels)} kernels that change most.")
        return HTML(paragraphs(sentences))

    def before_and_after(self) -> go.Figure | None:
        if self._is_triton:
            return None
        return bounds_figures.before_and_after(
            {self._short_names[k]: self._pairs(k) for k in self._drawn}, self._subtitle
        )

    def inner_loops(self) -> Any:
        listed = self._drawn[:MAX_LISTED]
        return HTML("".join(bounds_text.inner_loops(self._short_names[k], self._pair_with_code(k)) for k in listed))

    def trends(self) -> Any:
        """What `against_bound` draws, in words."""
        if self._is_triton:
            return None
        return HTML(paragraphs([bounds_text.trend(self._short_names[k], self._sweeps[k]) for k in self._drawn]))

    def against_bound(self) -> go.Figure | None:
        if self._is_triton:
            return None
        return bounds_figures.against_bound(
            {self._short_names[k]: self._sweeps[k] for k in self._drawn}, self._subtitle
        )

    def recommendations(self) -> Any:
        if self._is_triton:
            return HTML(paragraphs(bounds_text.by_architecture(self._records)))
        rows, notes = [], []
        for kernel in self._kernels:
            advised: dict[str, list[str]] = {}
            for rivals, (_, after) in zip(self._sweeps[kernel], self._pairs(kernel), strict=True):
                as_written = [text for text in other_findings(rivals) if text.startswith("As written")]
                advised.setdefault(" ".join([str(advise(rivals)), *as_written]), []).append(after.arch)
                if self._afters and kernel in self._drawn:
                    notes.append(bounds_text.against_advice(self._short_names[kernel], after, rivals))
            rows += [
                {"kernel": kernel, "architecture": ", ".join(own), "advice": text} for text, own in advised.items()
            ]
        return HTML(_table(rows) + paragraphs([note for note in notes if note]))

    def cures(self) -> Any:
        if not self._is_ours:
            return HTML("<p>Run this notebook with no source to see them tried on the trilinear kernels.</p>")
        pairs = [pair for kernel in self._kernels for pair in self._pairs(kernel)]
        architectures, rows = list(dict.fromkeys(old.arch for old, _ in pairs)), []
        cures = {
            "before": [old for old, _ in pairs],
            "after": [new for _, new in pairs],
            "32-bit indices": self._swept(NARROW, architectures, self._dtype, [max(self._imposed)]),
            "tuned": self._swept(TUNED, architectures, self._dtype, [TUNED_BOUND]),
        }
        for architecture in architectures:
            for direction in ("forward", "backward"):
                for cure, records in cures.items():
                    own = [r for r in records if r.arch == architecture and r.kernel.endswith(direction)]
                    rows += [{"architecture": architecture, "kernel": r.kernel, "cure": cure, **_cells(r)} for r in own]
        return HTML(paragraphs([_CURES]) + _table(rows))

    def times(self) -> Any:
        timed = {k: [record for rivals in self._sweeps[k] for record in rivals if record.rounds] for k in self._drawn}
        if not any(timed.values()):
            return HTML(paragraphs([f"{self._provenance} Fewer spills is evidence, not a speed-up."]))
        return bounds_figures.times({self._short_names[k]: own for k, own in timed.items()}, self._provenance)

    def explore(self) -> None:
        if self._is_triton:
            display(HTML(paragraphs([_NO_BOUNDS])))
            return

        def draw(architecture: str, bound: int | str, dtype: str = self._dtype) -> list[Any]:
            records = [r for r in self._records if r.arch == architecture and _is_at(r, bound) and dtype == self._dtype]
            records = records or self._swept(ORIGINAL, [architecture], dtype, [bound])
            built = [record for record in reversed(records) if not record.error]
            shown = {self._short_names[k]: r for k in self._drawn for r in built if _name(r) == k}
            title = f"{'As written' if bound == WRITTEN else f'A bound of {bound}'} on {architecture}"
            return [bounds_figures.at_one_bound(shown, title, self._compiled_by(records, dtype))]

        def controls(widgets: Any) -> dict[str, Any]:
            fixed = self._recorded or (self._records if self._is_built else [])
            bounds = {r.bound for r in fixed if r.bound and not r.as_written}
            bounds |= set() if fixed else {*range(64, MAX_THREADS + 1, 64), *self._imposed}
            has_written = not fixed or any(r.as_written for r in fixed)
            choices = {
                "architecture": list(dict.fromkeys([start.arch, *([r.arch for r in fixed] or self._compilable())])),
                "bound": [WRITTEN, *sorted(bounds)] if has_written else sorted(bounds),
            }
            choices |= {"dtype": list(FLOAT_TYPES)} if self._is_ours else {}
            return {name: widgets.Dropdown(options=options) for name, options in choices.items()}

        start = self._pair_with_code(self._drawn[0])[0]
        bound = WRITTEN if start.as_written else start.bound
        explore(draw, controls, architecture=start.arch, bound=bound, dtype=self._dtype)

    @cached_property
    def _records(self) -> list[BoundRecord]:
        bounds: list[int | str] = [WRITTEN, *self._imposed] if self._before == WRITTEN else [*self._imposed]
        if self._recorded or not (self._input and self._has_usual_architectures):
            return self._swept(ORIGINAL, self._architectures, self._dtype, bounds)
        if self._python:
            return self._swept(ORIGINAL, PYTHON_ARCHITECTURES, self._dtype, bounds)
        if self._is_built or self._settings["compile_commands"] or given_flags(self._settings["options"]).targets:
            return self._swept(ORIGINAL, None, self._dtype, bounds)
        # One compiler for all, where that can be had: nvcc 13 has no sm_70.
        first = compilers(self._settings["compiler"], self._input.prefers_nvrtc)[:1]
        usual = [name for name in self._architectures if name in supported_architectures(first)]
        return self._swept(ORIGINAL, usual, self._dtype, bounds)

    def _swept(
        self, subject: Subject, architectures: Any, dtype: str, limits: Sequence[int | str]
    ) -> list[BoundRecord]:
        if self._input and not self._recorded:
            is_fixed = self._is_built or (self._python and self._python.language == "triton")
            request = Request(self._kernel, architectures, [WRITTEN] if is_fixed else limits, **self._settings)
            return compile_sweep(self._input, request)
        if self._recorded:
            ours = [r for r in self._recorded if subject.holds(r, dtype)] if self._is_ours else self._recorded
            # A recording from a GPU has that GPU's architecture alone.
            shows_all = self._has_usual_architectures and len(limits) > 1 and all(r.language != "cuda" for r in ours)
            records = [r for r in ours if shows_all or r.arch in architectures] or ours
            records = [r for r in records if len(limits) > 1 or _is_at(r, limits[0])]
        else:
            records = voxel_bounds.study(subject, architectures, dtype, limits, **self._settings)
        chosen = [r for r in records if self._kernel in (None, r.kernel) or subject != ORIGINAL]
        if not chosen and subject == ORIGINAL:
            names = ", ".join(dict.fromkeys(record.kernel for record in records)) or f"none in {dtype} at {limits}"
            raise InputError(
                f"parameter kernel: the sweep has no {self._kernel or 'such rows'}. Kernels found: {names}"
            )
        return sorted(chosen, key=lambda record: record.kernel.endswith("backward"))

    @property
    def _is_triton(self) -> bool:
        return all(record.language == "triton" for record in self._records)

    def _compilable(self) -> list[str]:
        return supported_architectures(compilers(self._settings["compiler"]))

    @cached_property
    def _sweeps(self) -> dict[str, list[list[BoundRecord]]]:
        """By kernel, its rows on each architecture. Of a sweep over defines too, the first setting."""
        found: dict[str, dict[str, list[BoundRecord]]] = {}
        for record in (each for each in self._records if not each.error):
            rivals = found.setdefault(_name(record), {}).setdefault(record.arch, [])
            if not rivals or rivals[0].group == record.group:
                rivals.append(record)
        return {kernel: list(own.values()) for kernel, own in found.items()}

    @cached_property
    def _kernels(self) -> list[str]:
        """The one that changes most comes first."""
        return sorted(self._sweeps, key=lambda k: max(map(bounds_text.change_size, self._pairs(k))), reverse=True)

    @property
    def _drawn(self) -> list[str]:
        return self._kernels[:MAX_DRAWN]

    @cached_property
    def _short_names(self) -> dict[str, str]:
        if self._is_triton:  # its names head listings only, where there is room
            return {name: name for name in self._drawn}
        return bounds_figures.short_names(self._drawn)

    def _pairs(self, kernel: str) -> list[Pair]:
        return [self._pair(rivals) for rivals in self._sweeps[kernel]]

    def _pair(self, rivals: Sequence[BoundRecord]) -> Pair:
        if all(record.as_written for record in rivals):
            return rivals[0], rivals[0]
        # A sweep with no row as written starts from the bound that the kernel declares, or else from its largest.
        declared = rivals[0].written and rivals[0].written.bound
        stand_in = max(rivals, key=lambda r: (r.as_written, r.bound == declared, r.bound or 0))
        before = stand_in if self._before == WRITTEN else _row_at("before", self._before, rivals)
        if self._afters:
            return before, _row_at("after", self._afters[-1 if rivals[0].kernel.endswith("backward") else 0], rivals)
        advice = advise(rivals)
        return before, before if advice.keeps and self._before == WRITTEN else advice.best or before

    def _pair_with_code(self, kernel: str) -> Pair:
        return max(self._pairs(kernel), key=lambda pair: (pair[0].code is not None, bounds_text.change_size(pair)))

    def _compiled_by(self, records: Sequence[BoundRecord], dtype: str) -> str:
        how = "replayed from a recorded compile" if self._recorded else "built" if self._is_built else "compiled here"
        # A kernel in Python has one compiler, whichever assembler each architecture takes.
        versions = " and ".join(dict.fromkeys(record.compiler.partition(",")[0] for record in records))
        return f"{how} by {versions}, in {dtype}" if self._is_ours else f"{how} by {versions}"

    @property
    def _subtitle(self) -> str:
        return self._compiled_by(self._records, self._dtype)

    @property
    def _provenance(self) -> str:
        gpu = next((record.gpu for record in self._records if record.rounds), None)
        timing = (
            f"Times {'replayed from' if self._recorded else 'measured on'} {gpu}. {self._statistic}"
            if gpu
            else "No times were taken."
        )
        return f"{self._subtitle[0].upper()}{self._subtitle[1:]}. {timing}"


def _name(record: BoundRecord) -> str:
    """Each configuration is drawn as a kernel of its own."""
    return f"{record.kernel} {record.setting if record.language == 'triton' else record.configuration}".strip()


def _is_at(record: BoundRecord, bound: int | str) -> bool:
    return record.as_written if bound == WRITTEN else record.bound == bound and not record.as_written


def _row_at(name: str, bound: int | str, rivals: Sequence[BoundRecord]) -> BoundRecord:
    if not (found := [record for record in rivals if _is_at(record, bound)]):
        raise InputError(f"parameter {name} asks for {bound}, and the sweep has {', '.join(r.label for r in rivals)}")
    return found[0]


def _is_word(value: Any, *words: str) -> bool:
    return parameters.is_unset(value) or str(value).strip().lower().replace("_", " ").replace("-", " ") in words


def _text_or_none(value: Any) -> str | None:
    return None if parameters.is_unset(value) else str(value)


def _architecture(name: str, value: Any) -> str:
    suffix = "a" if str(value).strip().endswith("a") else ""
    return parameters.choice(name, str(value).strip().removesuffix("a"), ARCHITECTURES) + suffix


def _bound(name: str, value: Any) -> int:
    return parameters.count(name, value, MAX_THREADS)


def _folder(name: str, value: Any) -> str:
    if not Path(str(value)).is_dir():
        raise InputError(f"parameter {name}: there is no folder {value}{where_sought(str(value))}")
    return str(value)


def _defines(value: Any) -> dict[str, Any]:
    """A mapping, a list, or text such as "TILE=16,FAST" or "TILE=16 DEPTH=4"."""
    if isinstance(value, Mapping):
        return dict(value)
    if parameters.is_unset(value):
        return {}
    words = (
        value if isinstance(value, list | tuple) else re.split(r"\s*,\s*(?=\w+(?:=|,|$))|\s+(?=\w+=|-D)", str(value))
    )
    return macros([str(word).strip().removeprefix("-D") for word in words])


def _cells(record: BoundRecord) -> dict[str, str]:
    hidden = "stack B", "shared B", "block", "limited by"
    return {heading: cell for heading, cell in bounds_cells(record).items() if heading not in hidden}


def _table(rows: list[dict[str, str]]) -> str:
    def cell(tag: str, text: str) -> str:
        wrap = "anywhere" if len(text) > 30 else "normal"
        return f'<{tag} style="text-align: left; overflow-wrap: {wrap}">{as_text(text)}</{tag}>'

    body = "".join(f"<tr>{''.join(cell('td', text) for text in row.values())}</tr>" for row in rows)
    return (
        f"<table><thead><tr>{''.join(cell('th', name) for name in rows[0])}</tr></thead><tbody>{body}</tbody></table>"
    )
