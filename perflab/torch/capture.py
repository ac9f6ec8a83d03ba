"""From one call of a module to a pass that may stand in for the calls of its kind.

1. The module's own code makes the call, under observation. All that it can read is put under guard, and it must have
   changed none of that. Its Python is then a function of the guarded objects and of the call's kind alone.
2. So it is harmless to run it again, with its operators recorded. The recording becomes a pass.
3. The pass must agree with the module, on this call's values and on other ones.
"""

import math
import time
import timeit
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import torch

from perflab.core.guard import Guard
from perflab.guards.observer import observed
from perflab.measure.race import Times
from perflab.torch.agreement import Comparison, disagreement
from perflab.torch.calls import Call, Form, Refused, kind_of
from perflab.torch.reach import ModuleReach
from perflab.torch.recorder import Kept, Recording, record
from perflab.torch.snapshots import tensors_of
from perflab.torch.subclasses import Script
from perflab.torch.tensors import copied, have_same_bits, memory_id, span_of

# A check for changes may take this share of a recorded call, or else this many seconds.
GUARD_SHARE, GUARD_FLOOR = 1 / 4, 5e-4


class Observation(NamedTuple):
    """`obstacle` says why later calls could not do without the module's own code."""

    result: Any
    reach: ModuleReach
    obstacle: str | None


class Capture(NamedTuple):
    """The recording holds while the guards do, for arguments that are not among the tensors whose ids are `kept`.

    If one of those `has_gradients`, it holds only where grad mode is off. Calls on a subclass of Tensor must follow
    its `script`.
    """

    recording: Recording
    inside: Guard
    outside: Guard
    kept: Set[int]
    has_gradients: bool
    script: Script | None


def observe(module: Any, forward: Callable[..., Any], call: Call, private: Set[int]) -> Observation:
    """Makes the call. `private` has the ids of the objects that only the module's own code can get at."""
    reach, given = ModuleReach(private, call.is_dressed), _state_of_arguments(call)
    before = [(tensor, copied(tensor.detach())) for tensor in call.tensors]
    reach.add(module, "")
    reach.add(forward, "forward")
    for value in (torch.Tensor, torch.get_default_dtype, *_classes_of_containers(call)):
        reach.add(value, value.__name__)
    result = observed(reach, forward, call.args, call.kwargs)
    obstacle: str | None
    if reach.unknown is not None:
        obstacle = f"{reach.place}it may use {reach.unknown}, which can have an effect or differ from call to call"
    elif given != _state_of_arguments(call) or not all(have_same_bits(*pair) for pair in before):
        obstacle = "it changes an argument"
    elif label := _change_in(reach):
        obstacle = f"it changes {label}"
    else:
        memories = set(map(memory_id, call.tensors))
        shared = (label for tensor, label, _ in reach.tensors.values() if memory_id(tensor) in memories)
        obstacle = next((f"an argument shares its memory with {label}" for label in shared), None)
    return Observation(result, reach, obstacle)


def capture(module: Any, forward: Callable[..., Any], call: Call, reach: ModuleReach, with_script: bool) -> Capture:
    """For a call on plain tensors that was observed, with no obstacle."""
    weights = set(map(id, tensors_of(module))) | reach.frozen
    state = {key: Kept(tensor, label, key in weights) for key, (tensor, label, _) in reach.tensors.items()}
    paths = {id(each): path for path, each in module.named_modules() if path}
    started = time.perf_counter()
    recording = record(forward, call, state, paths, reach.inside.replacements)
    recording_seconds = time.perf_counter() - started
    if min(timeit.repeat(reach.outside.change, number=1, repeat=3)) > max(GUARD_SHARE * recording_seconds, GUARD_FLOOR):
        raise Refused("it can read so much data that a check for changes would cost more than a pass saves")
    has_gradients = any(tensor.requires_grad for tensor in (*recording.constants.values(), *recording.outside))
    script = Script(forward, call, lambda tensor: id(tensor) in state) if with_script else None
    return Capture(recording, reach.inside, reach.outside, frozenset(state), has_gradients, script)


def verify(run: Callable[[Call], Any], forward: Callable[..., Any], call: Call, expected: Any) -> tuple[Any, Times]:
    """Gives `run(call)`, once that has agreed with the `expected` result of `forward`, and how long each took.

    People warm a model up on zeros, which hide most faults. So the two must also agree on values made up for them.
    """
    comparisons = [Comparison(run(call), expected, call.tensors)]
    generator = torch.Generator().manual_seed(0)
    other = call.with_tensors(lambda tensor: _disturbed(tensor, generator))
    # The pass goes first. If it meets no error and no new shape, `forward` runs only the lines that were observed.
    times, started = Times(math.inf, math.inf), time.perf_counter()
    try:
        result = run(other)
    except Refused:
        raise
    except Exception:
        # The module does not take such values, as when it factorises a matrix.
        pass
    else:
        between = time.perf_counter()
        comparisons.append(Comparison(result, forward(*other.args, **other.kwargs), other.tensors))
        times = Times(between - started, time.perf_counter() - between)
    if difference := disagreement(*comparisons):
        raise Refused(f"perflab's pass differed from it in {difference}")
    return comparisons[0].ours, times


def _disturbed(tensor: Any, generator: Any) -> Any:
    """Somewhat larger, so that what is not negative stays so."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return tensor
    result = copied(tensor.detach())
    values = span_of(result)
    values += torch.rand(len(values), generator=generator) * (values.abs() / 4 + 0.25)
    return result


def _change_in(reach: ModuleReach) -> str | None:
    written = (label for tensor, label, before in reach.tensors.values() if not have_same_bits(tensor, before))
    return reach.inside.change() or reach.outside.change() or next(written, None)


def _state_of_arguments(call: Call) -> tuple[Any, ...]:
    form, tensors = Form.split((call.args, call.kwargs))
    with torch._C.DisableTorchFunctionSubclass():
        states = [(id(each), memory_id(each), each.storage_offset(), kind_of(each), *vars(each)) for each in tensors]
    return form.key, states


def _classes_of_containers(call: Call) -> set[type]:
    """A named tuple or a data class may have methods."""
    classes: set[type] = set()

    def note(value: Any) -> bool:
        classes.add(type(value))
        return False

    torch.utils._pytree.tree_leaves((call.args, call.kwargs), is_leaf=note)
    return {each for each in classes if not issubclass(each, torch.Tensor)}
