"""The conv layers that are alive, by name. A graph of torch's can hold only the name of a layer."""

from typing import Any, ClassVar, Protocol
from weakref import WeakValueDictionary

from perflab.core.operation import Operation
from perflab.ops.conv.activation import Activation
from perflab.runtime.call import Constants


class NamedLayer(Protocol):
    """What torch's operators need of a `ConvLayer`."""

    _rank: ClassVar[int]
    _name: str
    _operation: Operation
    _options: tuple[Any, ...]
    _constants: Constants
    _activation: Activation | None

    def _run(self, x: Any, out: Any, kernel: str | None, device: str | None) -> Any: ...


LAYERS: WeakValueDictionary[str, NamedLayer] = WeakValueDictionary()
