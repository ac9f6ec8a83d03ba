"""The arrays that a call is given, with a copy of what they held, so that every call can start from the same values."""

import contextlib
import mmap
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cuda import arrays, device
from perflab.core.errors import InputError, WrongAnswerError
from perflab.dispatch.coverage import overlap
from perflab.measure.timing import Call, Timer
from perflab.runtime.arrays import beside
from perflab.runtime.tensors import is_tensor


class Outcome(NamedTuple):
    """What a call returned, and what it left in each argument that it may write."""

    returned: Any
    written: Mapping[str, np.ndarray] = MappingProxyType({})


def host_array(value: Any) -> np.ndarray:
    """The value as a NumPy array, which is a view if it can be."""
    if is_tensor(value):
        return (value.float() if type_name(value) == "bfloat16" else value).numpy(force=True)
    return arrays.download(value) if arrays.is_device_array(value) else np.asarray(value)


def type_name(value: Any) -> str:
    return str(getattr(value, "dtype", "")).removeprefix("torch.")


def element_at(index: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(index, shape)))


class Inputs:
    """A call may write the arrays in `written`. The `outputs` are those of them whose old values do not matter.

    `copies` have what the arrays held. They are made on the host, unless the caller has dense ones already.
    """

    def __init__(
        self,
        named: Mapping[str, Any],
        written: Collection[str] = (),
        outputs: Collection[str] = (),
        copies: Mapping[str, Any] | None = None,
    ) -> None:
        self.named = named
        self.written = written
        self.outputs = outputs
        self.copies = copies or {name: host_array(array).copy("K") for name, array in named.items()}
        for name in written:
            if not self.may_change(name):
                raise InputError(f"{name} is in writes, so it cannot be read-only, broadcast or a map of a file")

    def run(self, call: Call) -> Outcome:
        """Make the call, and then put back what it wrote."""
        try:
            returned = self._detached(call())
            return Outcome(returned, {name: host_array(self.named[name]).copy("K") for name in self.written})
        finally:
            self.restore(self.written)

    def restoring(self, timer: Timer) -> Timer:
        """A timer that puts back what each call wrote, once the clock has stopped."""

        def timed(call: Call) -> float:
            try:
                return timer(call)
            finally:
                self.restore(self.written)

        return timed if self.written else timer

    def check_unchanged(self, who: str) -> None:
        """A changed argument is also put right, for the next candidate."""
        for name, before in self.copies.items():
            after = host_array(self.named[name])
            if (after.shape, after.dtype) != (before.shape, before.dtype):
                raise WrongAnswerError(f"{who} changed its input {name} to {after.dtype}{list(after.shape)}")
            if np.array_equal(after, before):
                continue
            # A NaN that is still NaN has not changed.
            if (changed := (after != before) & ((after == after) | (before == before))).any():
                place = element_at(np.argmax(changed), before.shape)
                message = f"{who} changed its input {name}: element {place} was {before[place]} and is {after[place]}"
                self.restore(each for each in self.named if self._differs(each))
                raise WrongAnswerError(message)

    @contextlib.contextmanager
    def holding(self, values: Mapping[str, np.ndarray]) -> Iterator[None]:
        """The same arrays, with other values in some of them for a while."""
        names = [name for name in values if self.may_change(name)]
        try:
            for name in names:
                self._write(name, values[name])
            yield
        finally:
            self.restore(names)

    def restore(self, names: Iterable[str]) -> None:
        """Puts back what these arrays held."""
        for name in names:
            self._write(name, self.copies[name])

    def may_change(self, name: str) -> bool:
        """Not if it maps a file, which a crash would leave with our values in it."""
        holder = self.named[name]
        while isinstance(holder, np.ndarray):
            holder = holder.base
        return self._is_writable(name) and not isinstance(holder, mmap.mmap)

    def _detached(self, result: Any) -> Any:
        """With a copy of any part that lies in a written argument, which is about to get its old values back."""
        if not self.written:
            return result
        if isinstance(result, tuple | list):
            return tuple(map(self._detached, result))
        if not any(overlap(result, self.named[name]) for name in self.written):
            return result
        return result.clone() if is_tensor(result) else host_array(result).copy("K")

    def _differs(self, name: str) -> bool:
        return not np.array_equal(host_array(self.named[name]), self.copies[name])

    def _is_writable(self, name: str) -> bool:
        """A broadcast view is not, and nor is a view of memory that is read-only."""
        array, shape = self.named[name], self.copies[name].shape
        steps = array.stride() if is_tensor(array) else array.strides
        if 0 not in shape and any(step == 0 and length > 1 for step, length in zip(steps, shape, strict=True)):
            return False
        return not isinstance(array, np.ndarray) or array.flags.writeable or array.flags.owndata

    def _write(self, name: str, values: Any) -> None:
        array = self.named[name]
        # An array that a candidate has resized cannot be put back. `check_unchanged` reports it.
        if tuple(array.shape) != values.shape or not self._is_writable(name):
            return
        if is_tensor(array):
            array.detach().copy_(values if is_tensor(values) else array.new_tensor(values))
        elif not isinstance(array, np.ndarray):
            with beside(array):
                transfer = device.current().copy if arrays.is_device_array(values) else arrays.transfer
                transfer(values, array)
        elif array.flags.writeable:
            np.asarray(array)[...] = values
        else:
            array.flags.writeable = True
            np.asarray(array)[...] = values
            array.flags.writeable = False


class Containers:
    """The lists and dicts among some arguments, at any depth, with their items as they are now."""

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._copies: list[tuple[Any, Any]] = []
        queue = list(arguments)
        for value in queue:
            if isinstance(value, list | dict) and not any(value is known for known, _ in self._copies):
                self._copies.append((value, value.copy()))
                queue += value.values() if isinstance(value, dict) else value
            elif isinstance(value, tuple):
                queue += value

    def check_unchanged(self, who: str) -> None:
        """One that has changed is also put right, for the next candidate."""
        changed = [(value, before) for value, before in self._copies if _identities(value) != _identities(before)]
        for value, before in changed:
            value.clear()
            (value.update if isinstance(value, dict) else value.extend)(before)
        if changed:
            raise WrongAnswerError(f"{who} changed a {type(changed[0][0]).__name__} among its inputs")


def _identities(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))
