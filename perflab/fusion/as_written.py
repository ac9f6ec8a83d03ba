"""How a fused function runs as written on tensors: by torch's rules, or else again by NumPy's."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, partial
from numbers import Number
from typing import Any, NamedTuple

from perflab.fusion.fused_call import call_through
from perflab.fusion.tensors import as_tensors, delivered, view
from perflab.fusion.tracing.reader import Reader
from perflab.fusion.tracing.trace import split
from perflab.fusion.unfused import Kind, kind_of
from perflab.runtime.tensors import is_tensor

MAX_KINDS = 256


def _may_come_to_need_numpy(reader: Reader, values: Sequence[Any]) -> bool:
    """Whether, though one call has worked on tensors, another of its kind may reach a step that only NumPy can take."""
    are_plain = all(is_tensor(value) or isinstance(value, Number | str | None) for value in values)
    if are_plain and not reader.volatile and "branch" not in reader.words:
        return False
    # One that is written for torch would get no further on views.
    in_place = (word for word in reader.words if word.endswith("_") and not word.startswith("_"))
    return not ("torch" in reader.words or any(hasattr(sys.modules["torch"].Tensor, word) for word in in_place))


@cache
def _final_types() -> frozenset[type]:
    """Of results that need no wrapping."""
    return frozenset({sys.modules["torch"].Tensor, type(None), bool, int, float})


class Conduct(NamedTuple):
    """Of a function on one kind of call. It `copies` its tensors first if it may have to start again after a write."""

    writes: bool
    has_effects: bool
    copies: bool
    final_types: frozenset[type]

    def may_start_again(self, error: Exception) -> bool:
        is_intact = self.copies or not self.writes
        return is_intact and (not self.has_effects or isinstance(error, TypeError | AttributeError))


class AsWritten:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # The flags and modes for which a function with side effects failed on tensors, so that it tries them once.
        self._needs_numpy: set[object] = set()
        # Kinds of call that have run by torch's rules.
        self._worked: dict[Kind, Conduct] = {}

    def forget(self) -> None:
        self._worked = {}

    def repeated(self, values: Sequence[Any], keywords: Iterable[str]) -> tuple[Callable[..., Any], Conduct] | None:
        """What to call for arguments like these, if such a call has worked on tensors."""
        conduct = self._worked.get(kind_of(values, keywords))
        if conduct and conduct.copies:
            return self._from_copies, conduct._replace(copies=False)
        return (self._function, conduct) if conduct else None

    def _from_copies(self, /, *args: Any, **kwargs: Any) -> Any:
        keywords = tuple(kwargs)
        on_views = partial(call_through, self._function, keywords=keywords, out=None)
        return self.by_either_rules((*args, *kwargs.values()), keywords, None, on_views)

    @cached_property
    def _asks_for_arrays(self) -> bool:
        return "numpy" in Reader(self._function).words

    def wrapped(self, result: Any, known: dict[int, Any]) -> Any:
        """Tensors in, tensors out, unless the function calls `.numpy()`."""
        if type(result) is tuple and _final_types().issuperset(map(type, result)):
            return result
        return result if self._asks_for_arrays else as_tensors(result, known)

    def in_compiler(self, values: Sequence[Any], keywords: Sequence[str], out: Any) -> Any:
        """torch.compile reads this code, so it is kept plain."""
        result = call_through(self._function, values, keywords, None)
        return delivered(as_tensors(result, {}) if any(map(is_tensor, values)) else result, out)

    def by_either_rules(
        self, values: Sequence[Any], keywords: Sequence[str], out: Any, on_views: Callable[[Sequence[Any]], Any]
    ) -> Any:
        """By torch's rules if the function works on tensors, and otherwise by NumPy's."""
        modes = tuple(value for value in values if type(value) in (bool, str))
        if modes in self._needs_numpy:
            return on_views([*map(view, values)])
        if (kind := kind_of(values, keywords)) in self._worked:
            conduct = later = self._worked[kind]
        else:
            reader = Reader(self._function, *split([None if is_tensor(value) else value for value in values], keywords))
            writes = reader.writes or any(word.endswith("_") for word in reader.words)
            conduct = Conduct(writes, bool(reader.effect), copies=writes, final_types=_final_types())
            later = conduct._replace(copies=writes and _may_come_to_need_numpy(reader, values))
        saved = [(value, value.detach().clone()) for value in values if conduct.copies and is_tensor(value)]
        try:
            result = call_through(self._function, values, keywords, None)
        except Exception as error:
            if not conduct.may_start_again(error):
                raise
            with contextlib.suppress(Exception):
                for tensor, before in saved:
                    view(tensor)[...] = view(before)
                result = on_views([*map(view, values)])
                self._needs_numpy |= {modes} if conduct.has_effects else set()
                return result
            raise
        if len(self._worked) >= MAX_KINDS:
            self.forget()
        self._worked[kind] = later
        return result if out is None else delivered(as_tensors(result, {}), out)
