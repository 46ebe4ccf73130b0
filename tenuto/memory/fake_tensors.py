"""Running PyTorch code on fake tensors, which have a shape and a dtype but no data.

PyTorch's own FakeTensorMode takes ten times as long, and its meta device does not support autocast.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tenuto.memory.usage import LiveTensors, tensors_in
from tenuto.runtime.units import MIB

aten = torch.ops.aten
MAX_CONSTANT_BYTES = 16 * MIB
NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
MAX_RESULTS = 20_000
_RESULTS: dict[Any, Any] = {}  # a cache of results as meta tensors, by operator and arguments


class FakeTensors(LiveTensors):
    """While active, weights and everything that is computed from them are fake, and take no memory.

    Reading a fake tensor's values raises an error. Constants such as windows and filters are computed for real, since
    a network may read them, or keep them in a global cache that outlives this mode.
    """

    def run(self, operator: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        assert isinstance(operator, torch._ops.OpOverload)
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or operator is aten._unsafe_view.default
        if is_view or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        is_constant = _is_constant(operator, tensors_in([*args, *kwargs.values()]))
        if is_constant and (operator._schema.is_mutable or NEEDS_VALUES.intersection(operator.tags)):
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        result = _meta_result(operator, args, kwargs)
        if is_constant and sum(each.nbytes for each in tensors_in([result])) <= MAX_CONSTANT_BYTES:
            return operator(*args, **kwargs)
        return _fake(result) if isinstance(result, Tensor) else tree_map_only(Tensor, _fake, result)


def _is_constant(operator: Any, inputs: list[Tensor]) -> bool:
    """Weights begin as `torch.empty` or as random numbers."""
    if any(hasattr(tensor.untyped_storage(), "is_fake") for tensor in inputs):
        return False
    return "empty" not in operator.name() and torch.Tag.nondeterministic_seeded not in operator.tags


def _meta_result(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if operator is aten._weight_norm_interface_backward.default:  # PyTorch 2.6 has no meta kernel for it
        return _meta(args[1]), _meta(args[2])
    key = operator, _signature(args), _signature(list(kwargs.items()))
    if key not in _RESULTS:
        if len(_RESULTS) >= MAX_RESULTS:
            _RESULTS.clear()
        args, kwargs = tree_map_only(Tensor, _meta, (args, kwargs))
        takes_device = any(each.name == "device" for each in operator._schema.arguments)
        result = operator(*args, **kwargs | ({"device": "meta"} if takes_device else {}))
        if operator is aten.convolution.default and args[0].ndim == 4 and args[0].stride(1) == 1:
            result = result.contiguous(memory_format=torch.channels_last)  # the real kernels keep this layout
        _RESULTS[key] = result
    return _RESULTS[key]


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _fake(meta: Tensor) -> Tensor:
    """A CPU tensor whose storage has the right size and a null pointer."""
    storage = torch._C._construct_storage_from_data_pointer(0, torch.device("cpu"), meta.untyped_storage().nbytes())
    tensor = torch.empty(0, dtype=meta.dtype).set_(storage, 0, meta.shape, meta.stride())
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    vars(tensor.untyped_storage())["is_fake"] = True
    return tensor
