"""Running PyTorch code on tensors that have sizes and no data.

PyTorch's fake tensors do this at ten times the cost, and its meta device knows no autocast.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tenuto.memory.usage import LiveTensors

aten = torch.ops.aten
_NOWHERE = torch.empty(2**20)  # where every hollow tensor claims to lie. No operator goes there
_RESULTS: dict[Any, Any] = {}  # as meta tensors, by operator and arguments
MAX_RESULTS = 20_000


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else (type(value), value)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _hollow(meta: Tensor) -> Tensor:
    size = meta.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(_NOWHERE.data_ptr(), _NOWHERE.device, size)
    return torch.empty(0, dtype=meta.dtype).set_(storage, 0, meta.shape, meta.stride())


class FakeTensors(LiveTensors):
    """While active, operators compute nothing and allocate nothing. What they give must not be used outside it."""

    def run(self, operator: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        assert isinstance(operator, torch._ops.OpOverload)
        views = operator.is_view or torch.Tag.inplace_view in operator.tags or operator is aten._unsafe_view.default
        if views or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if operator is aten._weight_norm_interface_backward.default:  # PyTorch 2.6 has no meta kernel for it
            return _hollow(_meta(args[1])), _hollow(_meta(args[2]))
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        key = operator, _outline(args), _outline(list(kwargs.items()))
        if key not in _RESULTS:
            if len(_RESULTS) >= MAX_RESULTS:
                _RESULTS.clear()
            args, kwargs = tree_map_only(Tensor, _meta, (args, kwargs))
            takes_device = any(each.name == "device" for each in operator._schema.arguments)
            result = operator(*args, **kwargs | ({"device": "meta"} if takes_device else {}))
            if operator is aten.convolution.default and args[0].ndim == 4 and args[0].stride(1) == 1:
                result = result.contiguous(memory_format=torch.channels_last)  # as real kernels keep it
            _RESULTS[key] = result
        result = _RESULTS[key]
        return _hollow(result) if isinstance(result, Tensor) else tree_map_only(Tensor, _hollow, result)
